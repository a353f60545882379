"""A child that starts as a new interpreter begins here, where forking is unsafe or absent."""

from __future__ import annotations

import multiprocessing.connection
import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

import psutil


def _end_with(parent: int) -> None:
    psutil.Process(parent).wait()
    os._exit(1)


def main(handle: int, parent: int, folder: Path) -> None:
    connection: Any
    if sys.platform == "win32":
        connection = multiprocessing.connection.PipeConnection(handle)
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    else:
        connection = multiprocessing.connection.Connection(handle)
    from memguard.core.process.reasons import Reason, Why
    from memguard.core.process.serve import Unusable, serve

    try:
        with (folder.parent / "server").open("rb") as file:
            server = pickle.load(file)
    except Exception as error:
        server = Unusable(Reason(Why.NOT_LOADED, str(error)))
    serve(connection, server, pickle.loads((folder / "setup").read_bytes()), folder, is_new_interpreter=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
