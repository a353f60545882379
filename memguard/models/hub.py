"""Fetch a model's small files for a sealed child, which has no network. Weights are never fetched."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import Any

from memguard.forecast.hollow.patches import when_imported, wrap
from memguard.forecast.hollow.trace import Untraceable

_REQUEST = "fetch.json"
_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".onnx",
    ".gguf",
    ".npz",
    ".ot",
)
_POLL_SECONDS = 0.005
_LONGEST_MESSAGE = 200


class Fetcher:
    """This answers the child's requests, in the kernel."""

    def __init__(self, scratch: Path) -> None:
        self._path = scratch / _REQUEST
        self.problem = ""  # with a config, which no model can do without

    def answer(self) -> None:
        if not self._path.exists():
            return
        from huggingface_hub import hf_hub_download

        asked = json.loads(self._path.read_text())
        try:
            hf_hub_download(**asked)
        except Exception as error:
            is_absent = type(error).__name__ in ("EntryNotFoundError", "RemoteEntryNotFoundError")
            if asked["filename"] == "config.json" and not is_absent:  # an adapter has none
                is_wrapped = type(error).__name__.startswith("Local") and error.__cause__
                cause = error.__cause__ if is_wrapped else error
                text = " ".join(str(cause).split())[:_LONGEST_MESSAGE]
                self.problem = f"needs the config of {asked['repo_id']}, which could not be fetched ({text})"
        self._path.unlink()


def fetch_through_the_kernel(scratch: Path) -> None:
    """Makes the child work offline, on the cache that the kernel fills."""
    from huggingface_hub import constants, file_download, try_to_load_from_cache

    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    constants.HF_HUB_OFFLINE = constants.HF_HUB_DISABLE_TELEMETRY = True
    when_imported({"transformers.utils.hub": lambda module: setattr(module, "_is_offline_mode", True)})

    @wrap(file_download, "_hf_hub_download_to_cache_dir")
    def _(original: Any, **call: Any) -> Any:
        asked = {name: call[name] for name in ("repo_id", "filename", "cache_dir", "revision", "repo_type")}
        if try_to_load_from_cache(**asked) is None and call["repo_type"] == "model":
            if call["filename"].endswith(_WEIGHTS):
                raise Untraceable(f"would download the weights {call['filename']} of {call['repo_id']}")
            draft = scratch / f"{_REQUEST}.part"
            draft.write_text(json.dumps({**asked, "token": call["token"]}, default=str))
            request = draft.rename(scratch / _REQUEST)
            while request.exists():
                time.sleep(_POLL_SECONDS)
        return original(**{**call, "local_files_only": True, "force_download": False})
