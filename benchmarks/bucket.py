"""A real S3-compatible server, on loopback, with dummy keys and every metadata lookup turned off."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret-0123"
PROGRAM = shutil.which("minio") or shutil.which(Path(__file__).parents[1] / ".venv-minio/bin/minio")


class Server:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://{self.address}"}
        self.environment = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://{self.address}",
        }
        (folder / "bucket").mkdir(parents=True)

    def start(self):
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_UPDATE": "off"}
        settings |= {"MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off", "HOME": str(self.folder.parent)}
        self.process = subprocess.Popen(
            [PROGRAM, "server", "--quiet", "--address", self.address, str(self.folder)],
            env={"PATH": os.environ["PATH"], **settings},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        direct, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 60
        while time.monotonic() < deadline and self.process.poll() is None:
            with suppress(OSError), direct.open(f"http://{self.address}/minio/health/cluster", timeout=5):
                return
            time.sleep(0.05)
        self.stop()
        raise RuntimeError("MinIO did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def serving(folder):
    """It has one bucket, named `bucket`. Meanwhile every S3 client of this process and its children goes there."""
    server, before = Server(Path(folder) / "server"), dict(os.environ)
    os.environ.update(server.environment)
    server.start()
    try:
        yield server
    finally:
        server.stop()
        for name in server.environment:
            os.environ.pop(name) if name not in before else os.environ.update({name: before[name]})
