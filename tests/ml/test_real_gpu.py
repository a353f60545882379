"""On a real CUDA device: make test-gpu."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import memguard
from benchmarks import gpu
from memguard.machine.gpus import read_gpus

pytestmark = pytest.mark.gpu


def test_nvml_sees_the_device_that_torch_uses_without_starting_cuda():
    script = "import torch; from memguard.machine.gpus import read_gpus;"
    script += "print(len(read_gpus()), torch.cuda.is_initialized())"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True)
        == f"{torch.cuda.device_count()} False\n"
    )
    assert str(torch.cuda.get_device_properties(0).uuid) in read_gpus()[0].uuid


def test_the_forecast_brackets_torchs_own_peak():
    forecast, truth = gpu.compare(*gpu.CASES[0])
    assert forecast.low <= truth <= forecast.high


@pytest.mark.parametrize("told", [True, False], ids=["planned for", "backed off from"])
def test_a_small_gpu_gives_the_same_vectors(told):
    dataset, embed = gpu.workload(layers=2, width=512, median=100)
    plain = dataset.map(embed, batched=True, batch_size=16)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(10**9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        ours = memguard.map(
            dataset, embed, batched=True, batch_size=2000, gpu_memory_limit="1GB" if told else None
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    np.testing.assert_allclose(list(ours["vector"]), list(plain["vector"]), atol=1e-3)


def test_a_function_that_starts_cuda_itself_moves_to_the_kernel():
    torch.ones(1, device="cuda")
    dataset, _ = gpu.workload(layers=1, width=64, median=10)
    ours = memguard.map(dataset, lambda row: {"v": float(torch.ones(3, device="cuda").sum())})
    assert set(ours["v"]) == {3.0}
    assert "Unprotected" in repr(memguard.last_run().report)
