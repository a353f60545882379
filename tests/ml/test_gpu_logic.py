"""The GPU path, against a stand-in NVML and a tensor budget that raises torch's own error."""

import weakref
from types import SimpleNamespace

import pytest
import torch
import transformers
from datasets import Dataset

import memguard
from benchmarks import data, workloads
from memguard.machine import cuda
from tests.core.test_machine import stand_in_nvml
from tests.helpers import MB, column, numbers
from tests.ml.notebook import Notebook, finding, rules


class OnDevice(torch.Tensor):
    is_cuda = True


class Device:
    """The part of torch.cuda that memguard uses, over tensors that are only counted."""

    def __init__(self, capacity):
        self.capacity, self.now, self.peak, self.refusals = capacity, 100 * MB, 100 * MB, 0

    def allocate(self, size):
        if self.now + size > self.capacity:
            self.refusals += 1
            raise torch.cuda.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**30:.2f} GiB")
        self.now += size
        self.peak = max(self.peak, self.now)
        tensor = torch.empty(0)
        weakref.finalize(tensor, lambda: setattr(self, "now", self.now - size))
        return tensor

    def as_torch_cuda(self):
        return SimpleNamespace(
            device_count=lambda: 1,
            get_device_properties=lambda _: SimpleNamespace(uuid="bb"),
            memory_allocated=lambda _: self.now,
            memory_reserved=lambda _: self.now,
            max_memory_allocated=lambda _: self.peak,
            max_memory_reserved=lambda _: int(self.peak * 1.1),
            reset_peak_memory_stats=lambda _: setattr(self, "peak", self.now),
            empty_cache=lambda: None,
            get_rng_state_all=list,
            set_rng_state_all=lambda _: None,
        )


@pytest.fixture
def device(monkeypatch):
    device = Device(2000 * MB)
    stand_in_nvml(monkeypatch, [("GPU-aa", 80_000 * MB, 0), ("GPU-bb", 2400 * MB, 500 * MB)])
    monkeypatch.setattr(cuda, "started", device.as_torch_cuda)
    monkeypatch.setattr(
        torch.cuda, "stand_in", device, raising=False
    )  # so that it is not the function's state
    return device


def model_using(megabytes):
    weights = torch.ones(4).as_subclass(OnDevice)

    def embed(batch):
        activations = torch.cuda.stand_in.allocate(sum(megabytes(n) for n in batch["n"]) * MB)
        return {"v": [n * int(weights[0]) + len(activations) for n in batch["n"]]}

    return embed


def test_the_batch_is_forecast_on_the_right_device_and_chosen_to_fit(device, capsys):
    ours = memguard.map(numbers(3000), model_using(lambda n: 10), batched=True)
    report = memguard.last_run().report
    assert column(ours, "v") == list(range(3000))
    assert (report.verdict, device.refusals) == ("too_big", 0)
    assert report.as_written.gpu.expected == pytest.approx(1.1 * 10_100 * MB, rel=0.02)
    assert 100 <= report.plan.batch_size <= 180
    shown = capsys.readouterr().err
    assert shown.index("Unprotected") < shown.index("Plan:")


def test_an_unforeseen_out_of_memory_error_frees_the_memory_and_backs_off(device, blind_probes):
    ours = memguard.map(
        numbers(600), model_using(lambda n: 1 if n < 200 else 40), batched=True, batch_size=200
    )
    assert column(ours, "v") == list(range(600))
    assert 0 < device.refusals < 12
    assert device.now == 100 * MB


def test_a_row_that_cannot_fit_names_the_gpu(device):
    with pytest.raises(memguard.MemGuardError, match="GPU memory, is asked for by row 0"):
        memguard.map(numbers(9), model_using(lambda n: 5000), batched=True)


def test_probes_in_the_kernel_leave_no_trace_in_its_state(device):
    order, embed = [], model_using(lambda n: 1)

    def function(batch):
        order.extend(batch["n"])
        return embed(batch)

    memguard.map(numbers(50), function, batched=True, batch_size=10)
    assert order == list(range(50))


@pytest.mark.parametrize(
    ("rule", "arguments", "near_miss"),
    [
        ("gpu-batch", "batch_size=1000", "batch_size=100"),
        ("cuda-in-fork", "batch_size=8, num_proc=2", "batch_size=8"),
    ],
)
def test_gpu_rules(device, rule, arguments, near_miss):
    notebook = Notebook(data=numbers(3000), embed=model_using(lambda n: 10))
    fix = finding(notebook.profile(f"data.map(embed, batched=True, {arguments})"), rule).fix
    for cell in (f"data.map(embed, batched=True, {near_miss})", fix):
        report = notebook.profile(cell)
        assert (report.verdict in ("fits", "tight"), rules(report)) == (True, [])


def test_a_model_on_the_cpu_gets_an_estimate_for_a_named_gpu():
    texts = Dataset.from_dict({"text": data.texts([100] * 50) * 200})
    arguments = {"batched": True, "batch_size": 10_000, "memory_limit": "500GB"}
    report = memguard.profile(texts, workloads.mini_lm(64), gpu_memory_limit="4GB", **arguments)
    config = transformers.AutoConfig.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    # The feed-forward layer's input and output are both alive at the peak, beside a few hidden states.
    least = 10_000 * 64 * 2 * config.intermediate_size * 4
    assert least < report.as_written.gpu.expected < 2 * least
    assert (report.verdict, "an estimate" in repr(report)) == ("too_big", True)
    assert report.tuned.gpu.expected < 4e9
