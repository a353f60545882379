"""Run a job under the recorder, with its ordinary effects turned off and any other made to end it."""

from __future__ import annotations

import builtins
import os
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import datasets
import torch
import tqdm

from memguard.core.patching import replaced
from memguard.core.process import audit_hook
from memguard.core.process.reasons import NotPure, Reason, Why
from memguard.forecast.hollow.batches import tensors_in
from memguard.forecast.hollow.patches import returning, when_imported, wrap
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import Kind, Log, Untraceable
from memguard.models import hub
from memguard.models.job import Job, Variant
from memguard.models.packing import PackedJob, unpack
from memguard.models.traced import devices, pretrained, quantized, trainers
from memguard.models.traced.loaders import Loaders
from memguard.models.traced.user_loops import UserLoops

_IN_MEMORY = "in-memory"
_CHECKPOINTS = "A loop's torch.save was left out."


def run(job: Job | PackedJob, variant: Variant, recorder: Recorder, scratch: Path, held_on_card: int) -> None:
    _silence()
    _keep_datasets_in(scratch, recorder.trace.host)
    loops = UserLoops(recorder)
    _stop_at_native_writers()
    _leave_out_checkpoints(recorder, loops)
    _stop_at_shell_commands()
    hub.fetch_through_the_kernel(scratch)
    modules = str(scratch / "modules")  # where trust_remote_code copies a model's code
    when_imported(
        {"transformers.dynamic_module_utils": lambda module: setattr(module, "HF_MODULES_CACHE", modules)}
    )
    quantized.stand_in(recorder)
    pretrained.load_without_weights(recorder)
    loaders = Loaders(recorder, variant.resize, scratch)
    trainers.shorten(recorder, loaders, scratch)
    if isinstance(job, PackedJob):
        job = unpack(job, recorder.mode)
    if variant.card is not None and (others := held_on_card - recorder.trace.gpu.held) > 0:
        recorder.trace.gpu.allocate(others, Kind.OTHER)
    if variant.card is not None:
        devices.choose_again(getattr(job.function, "__globals__", job.namespace))
    recorder.file = job.file
    recorder.rows = None if variant.resize.has_loader else variant.resize.rows
    work = loops.prepared(job, variant.text)
    # The seal would end the whole session. This hook sees most effects first, and ends only the trace, on its line.
    try:
        with audit_hook.watching([scratch, Path(tempfile.gettempdir())], (), stops=True):
            work()
    except NotPure as again:  # the watch raises anew as it ends, without the user's frames
        raise again.__context__ or again from None


def _silence() -> None:
    """A bar, a plot or a widget would be sent to the notebook."""

    @wrap(tqdm.std.tqdm, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **{**kwargs, "disable": True})

    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if (session := getattr(getattr(shell, "kernel", None), "session", None)) is not None:
        type(session).send = returning(None)
    vars(builtins).setdefault("display", returning(None))


def _stop_at_shell_commands() -> None:
    """`!command` opens a terminal first, which the seal would report as a write to /dev/ptmx, on no line."""

    def stop(*_: Any, **__: Any) -> None:
        raise NotPure(Reason(Why.PROGRAM))

    if "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()) is not None:
        shell.system = stop


def _keep_datasets_in(scratch: Path, ram: Log) -> None:
    """What `datasets` has cached already is still read."""
    real, cache = Path(datasets.config.HF_DATASETS_CACHE), scratch / "datasets"
    if not cache.exists():
        (cache / _IN_MEMORY).mkdir(parents=True)
        builders = datasets.packaged_modules._PACKAGED_DATASETS_MODULES
        for folder in real.glob("*"):
            if folder.is_dir() and folder.name not in (*builders, "downloads", "generator"):
                (cache / folder.name).symlink_to(folder)
    datasets.config.HF_HUB_OFFLINE = datasets.config.HF_DATASETS_OFFLINE = True
    datasets.config.HF_DATASETS_CACHE = cache
    datasets.config.DOWNLOADED_DATASETS_PATH = datasets.config.EXTRACTED_DATASETS_PATH = cache / "downloads"

    # A stream keeps its epoch in shared memory, which a sealed process can neither make nor write.
    torch.Tensor.share_memory_ = lambda tensor: tensor
    datasets.IterableDataset.set_epoch = returning(None)

    @wrap(datasets.Dataset, "_get_cache_file_path")
    def _(original: Any, dataset: Any, fingerprint: str) -> str:
        path = original(dataset, fingerprint)
        if os.path.exists(path) or path.startswith(str(cache)):
            return path
        return str(cache / os.path.basename(path))

    real_files = datasets.Dataset.cache_files.fget
    stand_in = [{"filename": str(cache / _IN_MEMORY / "source")}]

    @wrap(datasets.Dataset, "map")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("num_proc", None)  # a pool would make shared memory
        if not kwargs.get("load_from_cache_file", True):  # it would write over a file that is there
            kwargs["cache_file_name"] = tempfile.mktemp(".arrow", dir=cache)
        # A result that would stay in RAM is counted there, but cached, so that later traces need not make it again.
        with replaced(datasets.Dataset, "cache_files", property(lambda rows: real_files(rows) or stand_in)):
            result = original(*args, **kwargs)
        if result.data.nbytes and any(_IN_MEMORY in each["filename"] for each in result.cache_files):
            weakref.finalize(result, ram.free, ram.allocate(result.data.nbytes, Kind.OTHER))
        return result


def _stop_at_native_writers() -> None:
    """The audit hook cannot see these, and where there is no seal they would write zeros over a checkpoint."""

    def stop(original: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        place = next(iter((*args, *kwargs.values())), None)
        if isinstance(place, str | os.PathLike):
            raise NotPure(Reason(Why.FILE, os.fspath(place)))
        return original(value, *args, **kwargs)

    wrap(torch.serialization, "save")(stop)
    when_imported({"safetensors.torch": lambda module: wrap(module, "serialize_file")(stop)})


def _leave_out_checkpoints(recorder: Recorder, loops: UserLoops) -> None:
    """A loop's `torch.save` is skipped, as a Trainer's saving is, so that the later epochs can be traced."""
    skipped: set[str] = set()

    @wrap(torch.serialization, "save")
    def _(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if not (loops.running and isinstance(f, str | os.PathLike)):
            return original(obj, f, *args, **kwargs)
        skipped.add(os.path.abspath(f))
        recorder.trace.notes[_CHECKPOINTS] = 0
        # Saving copies one tensor at a time from the GPU.
        on_gpu = [tensor.nbytes for tensor in tensors_in(obj) if recorder.mode.is_on_gpu(tensor)]
        recorder.trace.host.borrow(max(on_gpu, default=0), kind=Kind.OTHER)
        return None

    torch.save = torch.serialization.save

    @wrap(torch, "load")
    def _(original: Any, f: Any, *_: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and os.path.abspath(f) in skipped:
            raise Untraceable(f"reads {os.fspath(f)}, which a preflight does not save", spoils=False)
        return original(f, **{**kwargs, "map_location": "cpu"})
