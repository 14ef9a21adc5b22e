"""Seeded nodes and pods, drawn from so few labels and ports that their rules keep running into each other."""

import random

from berth_core.jobspec.known_fields import PREFERRED, REQUIRED
from berth_core.model import GPU

HOST = "kubernetes.io/hostname"
NAMESPACES = {"red": {"tier": "gold"}, "green": {"tier": "gold", "audited": "yes"}, "blue": {}}
NODE_LABELS = {"zone": ["a", "b", "c"], "rack": ["1", "2", "3", "10"], "disk": ["ssd", "hdd"]}
POD_LABELS = {"app": ["web", "db", "cache"], "track": ["stable", "canary"]}
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
UNAUDITED = {"matchExpressions": [{"key": "audited", "operator": "DoesNotExist"}]}


class Generator(random.Random):
    def __init__(self, seed, node_count):
        super().__init__(seed)
        self.node_names = [f"node-{index}" for index in range(node_count)]

    def nodes(self):
        return [self._node(name, cordoned=index < 2) for index, name in enumerate(self.node_names)]

    def resident(self, name):
        pod = self._pod(name, self._sometimes(0.5, resources=self._resources(small=True)), ports=0.3)
        pod["spec"]["nodeName"] = self.choice(self.node_names)
        rules = self._sometimes(0.15, podAntiAffinity={REQUIRED: [self._pod_term(pod, [HOST, HOST, "rack"])]})
        # Neither of these binds a later pod.
        rules |= self._sometimes(0.1, podAffinity={REQUIRED: [self._pod_term(pod)]})
        pod["spec"] |= self._sometimes(0.1, topologySpreadConstraints=self._spreads(pod))
        pod["spec"]["affinity"] = rules
        return pod

    def job(self, name):
        return self._spreading_job(name) if self._chance(0.2) else self._mixed_job(name)

    def _spreading_job(self, name):
        """The policies of a spread only show on some of the nodes, among many pods, with no other rule in the way."""
        pod = self._pod(name, {}, ports=0)
        broad = {"labelSelector": {"matchExpressions": [{"key": "app", "operator": "Exists"}]}}
        spread = self._spread(pod, self.choice(["zone", "rack"])) | broad
        key = self.choice(list(NODE_LABELS))
        pod["spec"] |= {"topologySpreadConstraints": [spread], "nodeSelector": {key: self.choice(NODE_LABELS[key])}}
        return pod

    def _mixed_job(self, name):
        pod = self._pod(name, self._sometimes(0.4, resources=self._resources()), ports=0.15)
        spec = pod["spec"]
        if self._chance(0.15):
            spec["initContainers"] = [self._init_container(index) for index in range(self.randint(1, 3))]
        elif self._chance(0.05):
            spec["resources"] = {self.choice(["requests", "limits"]): {"cpu": self.choice(["3", "4"])}}
        spec |= self._sometimes(0.15, nodeSelector=self._labels(NODE_LABELS, 0.35))
        spec |= self._sometimes(0.5, tolerations=self._several(self._toleration))
        spec |= self._sometimes(0.45, topologySpreadConstraints=self._spreads(pod))
        spec["affinity"] = self._sometimes(
            0.25, nodeAffinity={REQUIRED: {"nodeSelectorTerms": self._several(self._node_term)}}
        )
        for section in ("podAffinity", "podAntiAffinity"):
            rules = self._sometimes(0.22, **{REQUIRED: self._several(lambda: self._pod_term(pod))})
            rules |= self._sometimes(0.1, **{PREFERRED: [{"weight": 50, "podAffinityTerm": self._pod_term(pod)}]})
            spec["affinity"][section] = rules
        return pod

    def _chance(self, probability):
        return self.random() < probability

    def _sometimes(self, probability, **fields):
        return fields if self._chance(probability) else {}

    def _several(self, make):
        return [make() for _ in range(self.choice([1, 1, 2]))]

    def _labels(self, choices, probability):
        return {key: self.choice(values) for key, values in choices.items() if self._chance(probability)}

    def _node(self, name, cordoned):
        room = {
            "cpu": self.choice(["2", "3500m", "8"]),
            "memory": self.choice(["2Gi", "4G", "16Gi"]),
            "ephemeral-storage": self.choice(["1Gi", "10Gi"]),
            "pods": self.choice(["3", "5", "110", "110", "110"]),
        } | self._sometimes(0.5, **{GPU: self.choice(["1", "4"])})
        taints = [
            {"key": key, "value": self.choice(["", "x"]), "effect": self.choice(EFFECTS)}
            for key in ("spot", "team")
            if self._chance(0.2)
        ]
        return {
            "metadata": {"name": name, "labels": {HOST: name} | self._labels(NODE_LABELS, 0.88)},
            "spec": {"taints": taints, "unschedulable": cordoned},
            "status": {"capacity": room | {"cpu": "64"}, "allocatable": room},
        }

    def _pod(self, name, container, ports):
        namespace = self.choice(["red", "red", "red", "green", "blue"])
        container = {"name": "main", "image": "box:1"} | container | self._sometimes(ports, ports=[self._port()])
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": namespace, "labels": self._labels(POD_LABELS, 0.85)},
            "spec": {"restartPolicy": "Never", "containers": [container]},
        }

    def _init_container(self, index):
        container = {"name": f"init-{index}", "image": "box:1", "resources": self._resources()}
        container |= self._sometimes(0.3, ports=[{"containerPort": 80, "hostPort": 80, "hostIP": f"127.0.1.{index}"}])
        return container | self._sometimes(0.5, restartPolicy="Always")

    def _resources(self, small=False):
        amounts = {"cpu": ["0", "250m", "0.5", "1"], "memory": ["512Mi", "1G"], "ephemeral-storage": ["512Mi"]}
        if not small:
            amounts = {name: [*values, "2" if name == "cpu" else "2Gi"] for name, values in amounts.items()}
        resources = {"requests": {}, "limits": self._sometimes(0.25, **{GPU: self.choice(["1", "2"])})}
        for name, amount in self._labels(amounts, 0.6).items():
            resources[self.choice(["requests", "requests", "limits"])][name] = amount
        return resources

    def _port(self):
        port = {"containerPort": 8000, "hostPort": self.choice([80, 80, 443])} | self._sometimes(0.25, protocol="UDP")
        return port | self._sometimes(0.5, hostIP=self.choice(["127.0.0.1", "127.0.0.2", "0.0.0.0"]))

    def _toleration(self):
        key = self.choice(["spot", "team", "node.kubernetes.io/unschedulable", ""])
        test = {"operator": "Exists"} if not key or self._chance(0.5) else {"value": self.choice(["", "x"])}
        return {"key": key} | test | self._sometimes(0.4, effect=self.choice(EFFECTS))

    def _expression(self, choices):
        key, operator = self.choice(list(choices)), self.choice(["In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = self.sample(choices[key], self.randint(1, 2)) if operator.endswith("In") else []
        return {"key": key, "operator": operator, "values": values}

    def _node_term(self):
        if self._chance(0.2):
            name = {"key": "metadata.name", "operator": self.choice(["In", "NotIn"])}
            return {"matchFields": [name | {"values": [self.choice(self.node_names)]}]}
        if self._chance(0.2):
            return {"matchExpressions": [{"key": "rack", "operator": self.choice(["Gt", "Lt"]), "values": ["2"]}]}
        return {"matchExpressions": self._several(lambda: self._expression(NODE_LABELS))}

    def _selection(self, pod, label_key_fields):
        """Return a labelSelector, at times with label keys to merge into it."""
        if self._chance(0.04):
            return {}
        own = pod["metadata"]["labels"].get("app", "web")
        selector = self.choice(
            [
                *[{"matchLabels": {"app": own}}] * 4,
                *[{"matchLabels": {"app": self.choice(POD_LABELS["app"])}}] * 2,
                *[{"matchExpressions": [self._expression({"app": POD_LABELS["app"]})]}] * 3,
                {},
            ]
        )
        return {"labelSelector": selector} | self._sometimes(0.25, **{self.choice(label_key_fields): ["track"]})

    def _pod_term(self, pod, keys=(HOST, "zone", "rack")):
        term = {"topologyKey": self.choice(keys)} | self._selection(pod, ["matchLabelKeys", "mismatchLabelKeys"])
        term |= self._sometimes(0.3, namespaces=self.sample(list(NAMESPACES), self.randint(1, 2)))
        selectors = [
            {},
            {"matchLabels": {"tier": "gold"}},
            {"matchLabels": {"tier": "none"}},
            {"matchLabels": {"kubernetes.io/metadata.name": "blue"}},
            {"matchLabels": {"tier": "gold"}} | UNAUDITED,
        ]
        # In a job's own term, kube-scheduler 1.34 takes a selector with only negative tests for every namespace.
        if "nodeName" in pod["spec"]:
            selectors.append(UNAUDITED)
        return term | self._sometimes(0.3, namespaceSelector=self.choice(selectors))

    def _spreads(self, pod):
        return [self._spread(pod, key) for key in self.sample([HOST, "zone", "rack"], self.choice([1, 1, 2]))]

    def _spread(self, pod, key):
        spread = {"topologyKey": key, "maxSkew": self.choice([1, 1, 2, 3])} | self._selection(pod, ["matchLabelKeys"])
        for policy in ("nodeAffinityPolicy", "nodeTaintsPolicy"):
            spread |= self._sometimes(0.7, **{policy: self.choice(["Honor", "Ignore"])})
        if self._chance(0.1):
            return spread | {"whenUnsatisfiable": "ScheduleAnyway"}
        return spread | {"whenUnsatisfiable": "DoNotSchedule"} | self._sometimes(0.4, minDomains=self.randint(2, 6))
