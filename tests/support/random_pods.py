"""Seeded nodes and pods with every kind of rule between pods, drawn from so few labels that the rules often meet."""

from berth_core.model import HostConstraint, HostPort, PodTerm, Rules, Spread
from berth_core.syntax.selectors import parse_selector
from tests.support.core import make_node, make_shape

_SELECTORS = ["app=web", "app=db", "app in (web,db)", "app!=web", "tier", "!tier", "app=web,tier=a", "tier=b", ""]


def random_nodes(dice, count):
    def labels(index):
        return {"host": f"n{index}"} | ({"zone": dice.choice("abc")} if dice.random() < 0.85 else {})

    return [make_node(f"n{index}", labels(index), cpu=dice.choice([3, 50])) for index in range(count)]


def random_namespaces(dice):
    return {name: {"team": dice.choice("xy")} for name in ("default", "other")}


def random_pod(dice):
    def key():
        return dice.choice(["zone", "host", "host"])

    def selector():
        return None if dice.random() < 0.05 else parse_selector(dice.choice(_SELECTORS))

    def term(weight=0):
        where = dice.choice([{}, {}, {"namespaces": ("other",)}, {"namespace_selector": parse_selector("team=x")}])
        return PodTerm(key(), selector(), weight=weight, **where)

    def spread():
        return Spread(key(), dice.randint(1, 2), selector(), dice.random() < 0.7, dice.choice([1, 1, 4]))

    def constraint():
        kind, soft = dice.choice(["UniqueHostAttr", "BalancedHostAttr"] * 2 + ["ExclusiveHost"]), dice.random() < 0.3
        if kind == "ExclusiveHost":
            return HostConstraint(kind, soft=soft)
        return HostConstraint(kind, dice.choice(["", "zone"]), set_name=dice.choice("st"), soft=soft)

    makers = {
        "pod_affinity": term,
        "pod_anti_affinity": term,
        "preferred_pods": lambda: term(dice.choice([-100, -7, 30])),
        "spread": spread,
        "host_ports": lambda: HostPort(dice.choice([80, 81]), ip=dice.choice(["0.0.0.0", "10.0.0.1", "10.0.0.2"])),
        "host_constraints": constraint,
    }
    rules = {
        name: tuple(make() for _ in range(dice.choice([1, 1, 2])))
        for name, make in makers.items()
        if dice.random() < 0.2
    }
    labels = {"app": dice.choice(["web", "db", "log"]), "tier": dice.choice(["a", "b", ""]), "run": dice.choice("123")}
    pairs = tuple(sorted((name, value) for name, value in labels.items() if value))
    namespace = dice.choice(["", "", "other"])
    return make_shape(
        Rules("main", namespace=namespace, labels=pairs, terminating=dice.random() < 0.05, **rules), cpu=1
    )
