"""etcd and an API server on loopback. Nodes are only objects here, so a bound pod stays Pending."""

from tests.support.kubernetes import daemons
from tests.support.kubernetes.cluster import Cluster
from tests.support.ports import free_port

# Both plugins count on controllers, which do not run here.
NO_CONTROLLERS = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"


class ControlPlane(Cluster):
    def __init__(self, folder, *api_server_flags):
        super().__init__(folder)
        self._flags = api_server_flags
        self._processes = {}

    def pids(self):
        return {name: process.pid for name, process in self._processes.items()}

    def start_api_server(self):
        process = daemons.start_api_server(self.folder, self.port, self._etcd_port, NO_CONTROLLERS, *self._flags)
        self._processes["kube-apiserver"] = process
        self._wait_for(lambda: self.api.has("/readyz") and self.api.has("/api/v1/namespaces/default"), process)

    def stop_api_server(self):
        self._kill("kube-apiserver")

    def start_scheduler(self, *flags, **settings):
        """Start kube-scheduler and return at once. `settings` are fields of KubeSchedulerConfiguration."""
        self.stop_scheduler()
        self._processes["kube-scheduler"] = daemons.start_scheduler(self.folder, self.kubeconfig, *flags, **settings)

    def stop_scheduler(self):
        self._kill("kube-scheduler")

    def start_controllers(self, *names):
        """Start kube-controller-manager with just these controllers, and return at once."""
        self._processes["kube-controller-manager"] = daemons.start_controller_manager(
            self.folder, self.kubeconfig, f"--controllers={','.join(names)}", "--kube-api-qps=500"
        )

    def close(self):
        for name in reversed(list(self._processes)):
            self._kill(name)

    def _start(self):
        port, self._etcd_port, peer_port = free_port(), free_port(), free_port()
        self._make_credentials(port)
        self._processes["etcd"] = daemons.start_etcd(self.folder, self._etcd_port, peer_port)
        self.start_api_server()

    def _kill(self, name):
        if process := self._processes.pop(name, None):
            process.kill()
            process.wait()
