"""GPU forecasts against measured peaks, back-off, and equal output. Each case has a process of its own.

python -m benchmarks.gpu [--cpu] [--out FILE] [WORD ...]

On a GPU, another process holds all but 15 GB of the card, and the truth is torch's reserved peak in plain `map`.
With --cpu the models are smaller, the estimate must cover the tensors that torch's profiler saw, and one preflight is
only traced.
"""

import argparse
import gc
import itertools
import json
import multiprocessing.connection
import os
import resource
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path

import datasets
import numpy as np
import torch

import memguard
from benchmarks import preflight_jobs
from benchmarks.gpu_models import WORKLOADS, Size, workload
from memguard.core.guard.armed import armed
from memguard.core.guard.reach import Cap, Reach
from memguard.core.machine import read_machine
from memguard.core.machine.memory import tree_use
from memguard.forecast.hollow import cards
from memguard.mapping.profile import session
from memguard.mapping.profile.tensors import MOST_GPU_SLACK
from memguard.models.explorer import Explorer
from memguard.models.job import of_cell as job_of_cell
from memguard.models.session import Session
from memguard.models.target import read_target

CARD = 15 * 10**9
CONTEXT = cards.of_size(CARD).context
SEGMENTS = (
    64 * 10**6
)  # the allocator's first segments and cuBLAS's workspace, which the CPU's profiler cannot see
ON_GPU, ON_CPU = Size("cuda", 768, 6, 1), Size("cpu", 128, 2, 1 / 16)
MEDIAN_ERROR, CASE_SECONDS = 0.05, 120
FORK = multiprocessing.get_context("fork")  # this process never touches CUDA, so its forks can


def forecast(name, size):
    rows, function, batch = workload(name, size)
    arguments = {"batched": True, "batch_size": batch}
    if size is ON_GPU:
        found = memguard.profile(rows, function, **arguments).as_written.gpu
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        rows.map(function, **arguments, new_fingerprint="truth")
        return {"truth": torch.cuda.max_memory_reserved(), "expected": found.expected, "high": found.high}
    session.LONGEST_BUDGET = 1.0  # for the other figures, which are not wanted here
    found = memguard.profile(rows, function, **arguments, gpu_memory_limit=CARD).as_written.gpu
    with torch.profiler.profile(profile_memory=True) as profiler:
        rows.map(function, **arguments, new_fingerprint="truth")
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())))
    weights = sum(tensor.nbytes for tensor in _tensors_of_models())
    tensors, estimate = weights + peak, found.expected - CONTEXT
    return {
        "tensors": tensors,
        "estimate": estimate,
        "holds": tensors <= estimate <= MOST_GPU_SLACK * tensors + SEGMENTS,
    }


def preflight(name, size):
    """On a card, each job is also run with a little more room than its verdict asks for, and a little less than any."""
    with tempfile.TemporaryDirectory() as folder:
        preflight_jobs.save_models(folder, only=None if size is ON_GPU else "bert")
        names = {"FOLDER": folder, "DEVICE": "cuda", "SCALE": 4 if size is ON_GPU else 1}
        exec(preflight_jobs.SETUP, names)
        job = job_of_cell(preflight_jobs.JOBS[name.removeprefix("preflight ")], names)
        target = read_target(None if size is ON_GPU else "T4", None, None)
        with closing(Session(job, target)) as traces:
            found = Explorer(traces, CASE_SECONDS).written
        if found.gpu is None or size is ON_CPU:
            return {"holds": found.verdict == "fits" and found.is_gpu_binding, "reason": found.reason}
        allocated, truth = _on_the_card(job, None)
        peaks, high = found.gpu.peaks, found.gpu.high - found.card.context
        return {
            "truth": truth,
            "expected": peaks.reserved,
            "high": high,
            "allocated_error": peaks.allocated / allocated - 1,
            "is_right_near_the_limit": bool(_on_the_card(job, high))
            and not _on_the_card(job, 0.9 * peaks.allocated),
        }


def _on_the_card(job, limit):
    """Returns torch's two peaks, or None if the job runs out of memory."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(1.0 if limit is None else limit / torch.cuda.mem_get_info()[1])
    try:
        exec(job.text, dict(job.namespace))
    except torch.OutOfMemoryError:
        return None
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def _tensors_of_models():
    modules = [item for item in gc.get_objects() if issubclass(type(item), torch.nn.Module)]
    return {tensor for module in modules for tensor in (*module.parameters(), *module.buffers())}


def back_off(_name, size):
    """Some late rows need far more than their size suggests, so no probe foresees it."""
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 4).to(size.device).requires_grad_(False)

    def function(batch):
        need = sum(CARD // 20 for n in batch["n"] if 7030 <= n < 7090)
        if size is ON_CPU and need > CARD:
            raise torch.OutOfMemoryError("CUDA out of memory")
        torch.empty(need if size is ON_GPU else 0, dtype=torch.uint8, device=size.device)
        return {"v": model(torch.tensor(batch["n"], device=size.device)[:, None] / 1e4).cpu().numpy()}

    rows = datasets.Dataset.from_dict({"n": range(50_000)})
    ours = memguard.map(rows, function, batched=True, batch_size=500)
    shrank = any("smaller" in change for change in memguard.last_run().report.changes)
    return {"holds": shrank and _same(ours, rows.map(function, batched=True, batch_size=10))}


def tuned(_name, size):
    """One batch of all the rows, under a limit that it passes."""
    rows, function, _ = workload("encoder", size)
    limit = 2 * 10**9 if size is ON_GPU else CONTEXT + 8 * 10**7
    ours = memguard.map(
        rows.select(list(range(len(rows))) * 4),
        function,
        batched=True,
        batch_size=None,
        gpu_memory_limit=limit,
    )
    was_too_big = memguard.last_run().report.verdict == "too_big"
    return {
        "holds": was_too_big
        and _same(ours.select(range(len(rows))), rows.map(function, batched=True, batch_size=8))
    }


def moved(_name, size):
    """The function moves its own model, and swallows errors, in a kernel whose forks cannot use CUDA."""
    torch.cuda.is_available()
    model = torch.nn.Linear(1, 4).requires_grad_(False)

    def function(batch):
        try:
            given = torch.tensor(batch["n"], device=size.device)[:, None] / 1e3
            return {"v": model.to(size.device)(given).cpu().numpy()}
        except RuntimeError:
            return {"v": np.zeros((len(batch["n"]), 4), "float32")}

    rows = datasets.Dataset.from_dict({"n": range(2000)})
    ours = memguard.map(rows, function, batched=True)
    return {"holds": _same(ours, rows.map(function, batched=True))}


def idle(_name, size):
    """Reading the machine, through NVML, must start no CUDA context: a fork could not use the card afterwards."""
    read_machine(Path())
    child = FORK.Process(target=torch.ones, args=(1,), kwargs={"device": size.device})
    child.start()
    child.join()
    return {"holds": child.exitcode == 0 and not torch.cuda.is_initialized()}


def capped(_name, size):
    """Beside CUDA, a cell of NumPy keeps the cap, and the card still works in it and after it."""
    model = torch.nn.Conv2d(3, 8, 3).to(size.device)

    def step():
        model(torch.ones(8, 3, 64, 64, device=size.device)).sum().backward()
        return float(torch.ones(10**6).pin_memory().sum() if size is ON_GPU else model.bias.grad.sum()) > 0

    works, was_refused = step(), False
    with armed(tree_use() + 5 * 10**8, np):
        try:
            np.empty(2 * 10**9, "u1")
        except MemoryError:
            was_refused = True
    return {"holds": works and was_refused and step()}


def under_the_cap(_name, size):
    """Whether CUDA can work under the cap: first kernels, large blocks and pinned memory. Only then may it stay on."""
    torch.ones(1, device=size.device)
    side = 8192 if size is ON_GPU else 256
    Reach.cap = lambda self: Cap.AT_THE_LIMIT  # in this process alone
    with armed(tree_use() + 2 * 10**9):
        has_cap = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
        blocks = [torch.ones(side, side, device=size.device) for _ in range(16)]
        loader = torch.utils.data.DataLoader(torch.ones(64, 3, 64, 64), 16, pin_memory=size is ON_GPU)
        model = torch.nn.Conv2d(3, 8, 3).to(size.device)
        for batch in loader:
            model(batch.to(size.device)).sum().backward()
        is_right = float((blocks[0] @ blocks[1])[0, 0]) == side
        kept_cap = resource.getrlimit(resource.RLIMIT_DATA)[0] != resource.RLIM_INFINITY
    return {"holds": has_cap and kept_cap and is_right}


def _same(ours, plain):
    return bool(np.allclose(list(ours["v"]), list(plain["v"]), atol=1e-2))


CASES = {
    **dict.fromkeys(WORKLOADS, forecast),
    **{f"preflight {name}": preflight for name in preflight_jobs.JOBS},
    **{case.__name__: case for case in (back_off, tuned, moved, idle, capped, under_the_cap)},
}


def in_a_process(name, size):
    def work():
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as store:
            os.environ["MEMGUARD_CACHE_DIR"] = store
            try:
                theirs.send(CASES[name](name, size))
            except Exception:
                theirs.send({"holds": False, "error": traceback.format_exc()})

    (ours, theirs), began = FORK.Pipe(), time.monotonic()
    (process := FORK.Process(target=work)).start()
    multiprocessing.connection.wait([ours, process.sentinel], CASE_SECONDS)
    result = ours.recv() if ours.poll() else {"holds": False, "error": "It crashed, or ran out of time."}
    process.join(1)
    process.kill()
    process.join()
    return {**result, "seconds": round(time.monotonic() - began, 1)}


@contextmanager
def ballast():
    """Gives the card's name."""

    def hold():
        weight = torch.empty(max(torch.cuda.mem_get_info()[0] - CARD, 0), dtype=torch.uint8, device="cuda")
        theirs.send(torch.cuda.get_device_name(weight.device))
        time.sleep(3600)

    ours, theirs = FORK.Pipe()
    (process := FORK.Process(target=hold, daemon=True)).start()
    theirs.close()
    try:
        yield ours.recv()
    except EOFError:
        sys.exit("This needs a CUDA device and a CUDA build of torch. --cpu checks the command without them.")
    finally:
        process.kill()


def run(names, size, card):
    results = {}
    for name in names:
        results[name] = result = in_a_process(name, size)
        if "truth" in result:
            result["error_share"] = result["expected"] / result["truth"] - 1
            result["holds"] = result["truth"] <= result["high"] and result.get(
                "is_right_near_the_limit", True
            )
        print(name, result, flush=True)
    errors = [abs(result["error_share"]) for result in results.values() if "truth" in result]
    median = statistics.median(errors or [0])
    holds = median <= MEDIAN_ERROR and all(result["holds"] for result in results.values())
    return {
        "version": 1,
        "device": card,
        "torch": torch.__version__,
        "median_error": median,
        "holds": holds,
        "cases": results,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("gpu.json"))
    asked = parser.parse_args()
    datasets.disable_progress_bars()
    names = [name for name in CASES if not asked.words or any(word in name for word in asked.words)]
    if asked.cpu:  # whose kernels for 16-bit floats work in 32-bit copies, which a GPU never makes
        names = [name for name in names if "float16" not in name]
        names = [name for name in names if CASES[name] is not preflight or name == "preflight classifier"]
        found = run(names, ON_CPU, "cpu")
    else:
        with ballast() as card:
            found = run(names, ON_GPU, card)
    asked.out.write_text(json.dumps(found, indent=1))
    median = "" if asked.cpu else f"median error {found['median_error']:.1%}; "
    print(f"{found['device']}: {median}{'all' if found['holds'] else 'NOT all'} targets met")
    return not found["holds"]


if __name__ == "__main__":
    sys.exit(main())
