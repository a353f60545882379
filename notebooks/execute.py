"""Execute a notebook in a real kernel of this environment, and print what its cells show."""

import os
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat
from traitlets.config import Config


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    # The stock kernel runs whichever `python` comes first.
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("PYTEST_CURRENT_TEST", None)
    with tempfile.TemporaryDirectory() as folder:
        environment.setdefault("MEMGUARD_CACHE_DIR", str(Path(folder, "store")))
        sockets = {"transport": "ipc", "ip": str(Path(folder, "kernel"))} if os.name == "posix" else {}
        client = nbclient.NotebookClient(notebook, timeout=600, config=Config(KernelManager=sockets))
        client.execute(cwd=folder, env=environment)
    return notebook


def shown(cell):
    texts = (
        output.get("text") or output.get("evalue") or output.get("data", {}).get("text/plain", "")
        for output in cell.get("outputs", ())
    )
    return "\n".join(text.strip() for text in texts if text.strip())


if __name__ == "__main__":
    print("\n\n".join(filter(None, map(shown, execute(sys.argv[1]).cells))))
