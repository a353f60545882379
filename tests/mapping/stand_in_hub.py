"""One dataset repository of the Hugging Face Hub, on loopback, for its real client. It has no large-file storage."""

import base64
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import HfFileSystem, constants

API, FILES = "/api/datasets/me/repo", "/datasets/me/repo/resolve/main/"
COMMIT = "0" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.arguments = {
            "output": "hf://datasets/me/repo/out",
            "storage_options": {"endpoint": self.url, "token": "hf_stand_in"},
        }
        self.files, self.commits = {}, 0
        self.loses_next_deletions_answer = False

    def entries(self):
        found = {}
        for name, content in list(self.files.items()):
            found[name] = {"type": "file", "path": name, "size": len(content), "oid": COMMIT}
            while name := name.rpartition("/")[0]:
                found[name] = {"type": "directory", "path": name, "oid": COMMIT}
        return found


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, body, status=200):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if path.startswith(FILES):
            first, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").split("-")
            self.answer(
                self.server.files[path.removeprefix(FILES)][int(first) : int(last) + 1 if last else None]
            )
        elif path.startswith(f"{API}/tree/main"):
            self.list(path.removeprefix(f"{API}/tree/main").strip("/"), "recursive=true" in url.query.lower())
        else:
            self.answer({"id": "me/repo", "sha": COMMIT})

    def list(self, folder, recursive):
        entries, start = self.server.entries(), f"{folder}/".lstrip("/")
        below = [
            name
            for name in entries
            if name.startswith(start) and (recursive or "/" not in name[len(start) :])
        ]
        if folder and not below:
            return self.answer({"error": "No such folder."}, 404)
        return self.answer([entries[name] for name in below])

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if "/paths-info/" in self.path:
            entries = self.server.entries()
            self.answer([entries[name] for name in parse_qs(body)["paths"] if name in entries])
        elif "/preupload/" in self.path:
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        else:
            self.commit([json.loads(line) for line in body.splitlines()])

    def commit(self, operations):
        hub = self.server
        deleted = [each["value"]["path"] for each in operations if each["key"] == "deletedFile"]
        if not hub.files.keys() >= set(deleted):
            return self.answer({"error": "A file with this name does not exist."}, 404)
        for name in deleted:
            del hub.files[name]
        for file in (each["value"] for each in operations if each["key"] == "file"):
            hub.files[file["path"]] = base64.b64decode(file["content"])
        hub.commits += 1
        if deleted and hub.loses_next_deletions_answer:
            hub.loses_next_deletions_answer = False
            return self.answer({"error": "Gateway timeout"}, 504)
        return self.answer({"commitUrl": f"{hub.url}/datasets/me/repo/commit/{COMMIT}", "commitOid": COMMIT})


@contextmanager
def serving(monkeypatch):
    with Hub() as hub:
        look_up = socket.getaddrinfo

        def only_the_stand_in(host, port, *more, **options):
            assert (host, port) == hub.server_address, "a request was about to leave the stand-in"
            return look_up(host, port, *more, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        thread = threading.Thread(target=hub.serve_forever, args=[0.01])
        thread.start()
        try:
            yield hub
        finally:
            hub.shutdown()
            thread.join()
            HfFileSystem.clear_instance_cache()
