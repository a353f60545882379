"""A real Ray cluster on this machine that can reach nothing else.

python -m benchmarks.cluster ARGUMENTS    run `python ARGUMENTS` in a network namespace with loopback alone

Ray queries cloud metadata addresses as it starts, even with its usage statistics off. So `Cluster` starts
only inside that namespace, and with the settings that keep Ray from trying.
"""

import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.meter import descendants

_UNSHARE = ["unshare", "--net"] + ["--map-root-user"] * bool(os.geteuid())
_SET_FLAGS, _UP = 0x8914, 0x41
# A lost node is noticed in about two seconds.
_HEALTH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


def is_isolated():
    return [name for _, name in socket.if_nameindex()] == ["lo"] and "MEMGUARD_TEST_NAMESPACE" in os.environ


class Cluster:
    """A head with no CPU, and a node for each dict of Ray resources. None of them sees into `private`."""

    def __init__(self, nodes, private=None):
        if not is_isolated():
            raise RuntimeError("Ray starts only under: python -m benchmarks.cluster ...")
        self._home = Path(tempfile.mkdtemp(prefix="ray"))
        (self._home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._before = dict(os.environ)
        os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
        os.environ.update(
            HOME=str(self._home),
            TMPDIR=str(self._home),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
        )
        command = [sys.executable, "-c", f"from benchmarks.cluster import serve; serve({nodes!r})"]
        if private is not None:
            hide = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", hide, str(private), *command]
        # Detached, as a real cluster is: descendants would count as the notebook's own memory.
        self._link = subprocess.Popen(
            ["setsid", "--fork", *command], cwd=self._home, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._link.wait()
        os.environ["RAY_ADDRESS"], self._host, self._raylets = json.loads(self._link.stdout.readline())

    def kill_node(self, number):
        _kill_tree(self._raylets[number])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()
        _kill_tree(self._host)
        os.environ.clear()
        os.environ.update(self._before)
        shutil.rmtree(self._home, ignore_errors=True)


def _kill_tree(root):
    for pid in [root, *descendants(root)]:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def serve(nodes):
    from ray import cluster_utils

    if not is_isolated():
        raise RuntimeError("Ray starts only under: python -m benchmarks.cluster ...")
    cluster = cluster_utils.Cluster()
    cluster.add_node(num_cpus=0, node_ip_address="127.0.0.1", include_dashboard=False, _system_config=_HEALTH)
    started = [cluster.add_node(node_ip_address="127.0.0.1", **node) for node in nodes]
    print(
        json.dumps(
            [cluster.address, os.getpid(), [node.all_processes["raylet"][0].process.pid for node in started]]
        ),
        flush=True,
    )
    sys.stdin.read()


def main():
    if "MEMGUARD_TEST_NAMESPACE" not in os.environ:
        environment = {
            **os.environ,
            "MEMGUARD_TEST_NAMESPACE": "1",
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": os.getcwd(),
        }
        if shutil.which("unshare") and not subprocess.run([*_UNSHARE, "true"]).returncode:
            os.execvpe(
                "unshare", [*_UNSHARE, sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:]], environment
            )
        print("No network namespace can be made here, so nothing that starts Ray will run.", flush=True)
    elif is_isolated():
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])


if __name__ == "__main__":
    main()
