"""Stops beside torch, accelerate and polars."""

import functools
import pickle
import sys

import numpy as np
import pytest
import torch

from memguard.core.guard.armed import armed
from tests.helpers import limit


def test_accelerate_finds_a_batch_size_that_fits():
    accelerate = pytest.importorskip("accelerate")

    @accelerate.find_executable_batch_size(starting_batch_size=10)
    def train(batch_size):
        layers = [torch.ones(batch_size, 100_000) for _ in range(100)]
        return len(layers[0])

    with armed(limit(170), train):
        assert 0 < train() < 10


def test_a_refusal_by_torch_is_not_swallowed():
    with pytest.raises(MemoryError, match="asked for 800 MB"), armed(limit(150), torch):
        try:  # noqa: SIM105
            torch.ones(200_000_000)
        except RuntimeError:
            pass
    assert sys.exc_info() == (None, None, None)


def test_an_optimizer_that_is_stopped_in_its_first_step_is_named_and_can_step_again():
    torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]).step()  # for its imports
    weights = [torch.nn.Parameter(torch.zeros(size)) for size in (9, 60_000_000)]
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer = torch.optim.AdamW(weights)
    with pytest.raises(MemoryError, match="optimizer's step is half done"), armed(limit(60), optimizer):
        optimizer.step()
    weights[1].data, weights[1].grad = torch.zeros(9), None
    weights[1].grad = torch.zeros(9)
    optimizer.step()
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_a_mapped_file_is_not_refused_and_a_kept_function_pickles_later(tmp_path):
    with open(path := tmp_path / "sparse", "wb") as file:
        file.truncate(10**9)
    with armed(limit(150), torch):
        mapped = functools.partial(torch.from_file, str(path), size=10**9, dtype=torch.uint8)
        assert mapped()[-1] == 0
    assert pickle.loads(pickle.dumps(mapped)).func is torch.from_file


def test_polars_is_never_refused_below_the_machines_own_limit():
    """A refusal would abort this process."""
    polars = pytest.importorskip("polars")
    column = polars.Series(np.arange(10**6))
    with pytest.raises(MemoryError, match="past a limit"), armed(limit(50), column):
        joined = polars.concat([column] * 40, rechunk=True)
        while joined.len():
            pass
