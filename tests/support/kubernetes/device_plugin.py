"""A stand-in for NVIDIA's device plugin, with invented GPUs. It serves until its standard input closes.

Each field of the few messages that it needs is a string or a message, so one encoding does for all.
"""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc

from tests.support.kubernetes import programs
from tests.support.mesh import wait_until

RESOURCE = "nvidia.com/gpu"
DEVICES = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "ab"]
SOCKET = "stand-in.sock"


@contextmanager
def invented_gpus(cluster):
    def offered():
        return cluster.api.get(f"/api/v1/nodes/{cluster.node}")["status"]["allocatable"].get(RESOURCE)

    command = [sys.executable, "-m", __name__, cluster.node_path("/var/lib/kubelet/device-plugins")]
    with subprocess.Popen(command, cwd=programs.PROJECT, stdin=subprocess.PIPE):
        wait_until(lambda: offered() == str(len(DEVICES)), interval=0.2)
        yield DEVICES
    wait_until(lambda: offered() == "0", interval=0.2)


def field(number, *parts):
    value = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    assert len(value) < 128, "its length must fit in one byte"
    return bytes([number << 3 | 2, len(value)]) + value


def values(message):
    """Of a message with one repeated field."""
    while message:
        end = 2 + message[1]
        yield message[2:end]
        message = message[end:]


def list_and_watch(_request, context):
    ended = threading.Event()
    context.add_callback(ended.set)
    yield b"".join(field(1, field(1, device), field(2, "Healthy")) for device in DEVICES)
    ended.wait()


def allocate(request, _context):
    variables = (field(1, "NVIDIA_VISIBLE_DEVICES") + field(2, b",".join(values(each))) for each in values(request))
    return b"".join(field(1, field(1, variable)) for variable in variables)


def main(folder):
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda *_: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    server = grpc.server(ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)])
    server.add_insecure_port(f"unix:{folder}/{SOCKET}")
    server.start()
    with grpc.insecure_channel(f"unix:{folder}/kubelet.sock", [("grpc.default_authority", "localhost")]) as channel:
        register = channel.unary_unary("/v1beta1.Registration/Register")
        register(field(1, "v1beta1") + field(2, SOCKET) + field(3, RESOURCE), timeout=60, wait_for_ready=True)
    sys.stdin.read()
    server.stop(0).wait()


if __name__ == "__main__":
    main(sys.argv[1])
