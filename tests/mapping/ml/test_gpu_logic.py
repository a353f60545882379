"""The GPU paths, against two stand-in cards of 15 GB."""

import itertools
import os
from pathlib import Path

import multiprocess
import pytest
import torch
from datasets import Dataset
from transformers.pytorch_utils import Conv1D

import memguard
from memguard.mapping.run import audit
from memguard.mapping.run.job import Job
from memguard.mapping.run.pace import Pace
from tests.fake_clock import FakeClock
from tests.helpers import MB, column, numbers, saved
from tests.mapping.ml.notebook import Notebook, finding, rules


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "stand_in")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "stand_in"), prepend=os.pathsep)
    monkeypatch.setenv("STAND_IN_GPUS", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    import stand_in_cuda

    FakeClock(monkeypatch)  # only memory then ends a search
    return stand_in_cuda.install(2, monkeypatch.setattr)


def cut_tasks(monkeypatch, *batches):
    """The tasks have so many batches in turn, however long those take."""
    counts = itertools.cycle(batches)
    monkeypatch.setattr(Pace, "task_rows", lambda self, batch_size, *_: next(counts) * batch_size)


def model_using(megabytes, device=0):
    """Its weights are on the card already. It prints the size of each batch."""
    weights = torch.cuda.stand_in.load(1000, device)

    def embed(batch):
        activations = torch.cuda.stand_in.take(sum(megabytes(n) for n in batch["n"]), device)
        print(len(batch["n"]))
        return {"v": [n * int(weights[0]) + len(activations) for n in batch["n"]]}

    return embed


def batch_sizes(capsys):
    return list(map(int, capsys.readouterr().out.split()))


def test_the_batch_is_forecast_and_chosen_to_fit_and_the_cache_is_given_back(gpus, capsys):
    ours = memguard.map(numbers(3000), model_using(lambda n: 50), batched=True)
    report, card = memguard.last_run().report, gpus.cards[0]
    assert column(ours, "v") == list(range(3000))
    assert (report.verdict, card.refusals, card.cached) == ("too_big", 0, [])
    assert report.as_written.gpu.expected == pytest.approx(51_000 * MB, rel=0.02)
    assert 128 <= report.plan.batch_size <= 270
    assert "in the kernel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fraction", "others", "verdict"), [(1, 0, "fits"), (0.5, 0, "too_big"), (1, 7000, "too_big")]
)
def test_the_budget_has_torchs_cache_but_not_what_is_capped_or_taken(gpus, fraction, others, verdict):
    embed, card = model_using(lambda n: 10), gpus.cards[0]
    gpus.take(13_500)  # a near miss, which stays in the cache
    card.fraction, card.others = fraction, others * MB
    assert memguard.profile(numbers(3000), embed, batched=True).verdict == verdict


def test_each_device_has_its_figure_and_the_fullest_sets_the_batch(gpus):
    light, heavy = model_using(lambda n: 30, 0), model_using(lambda n: 20, 1)
    gpus.cards[1].others = 11_000 * MB
    report = memguard.profile(numbers(3000), lambda batch: light(batch) and heavy(batch), batched=True)
    assert 64 <= report.plan.batch_size <= 135
    assert "GPU 0 (Tesla T4): as written, 31 GB of 14.7 GB" in repr(report)
    assert "GPU 1 (Tesla T4): as written, 21 GB of 3.7 GB" in repr(report)


def test_the_run_halves_its_batch_on_a_shortage_and_grows_it_again(gpus, blind_probes, monkeypatch, capsys):
    cut_tasks(monkeypatch, 16)
    embed = model_using(lambda n: 300 if 1000 <= n < 1400 else 1)
    ours = memguard.map(numbers(30_000), embed, batched=True, batch_size=200)
    sizes = batch_sizes(capsys)
    assert column(ours, "v") == list(range(30_000))
    assert 0 < gpus.cards[0].refusals < 8
    assert (sizes[0], max(sizes)) == (200, 200)
    assert 200 in sizes[sizes.index(min(sizes[:-1])) :]
    assert gpus.cards[0].allocated == 1000 * MB


@pytest.mark.parametrize("batches", [(16,), (1, 8)], ids=["long tasks", "some with few long rows"])
def test_short_rows_go_in_larger_batches_under_one_budget_of_padded_tokens(
    gpus, batches, monkeypatch, capsys
):
    cut_tasks(monkeypatch, *batches)
    monkeypatch.setattr(audit, "_CHECK_SECONDS", 1000)  # each check is as large as it may be
    weights, card, run, in_probes = gpus.load(1000), gpus.cards[0], Job.run, []
    monkeypatch.setattr(Job, "run", lambda job: in_probes.append(card.refusals) or run(job))

    def embed(batch):
        lengths = list(map(len, batch["ids"]))
        torch.cuda.stand_in.take(len(lengths) * max(lengths))
        print(len(lengths))
        return {"v": [length * int(weights[0]) for length in lengths]}

    lengths = [500 if n % 50 == 7 else 20 + n % 5 for n in range(20_000)]
    ours = memguard.map(Dataset.from_dict({"ids": [[1] * length for length in lengths]}), embed, batched=True)
    assert column(ours, "v") == lengths
    assert memguard.last_run().report.plan.batch_size < 28  # as many of the longest as fit
    assert max(batch_sizes(capsys)) > 200
    assert card.refusals == in_probes[0] < 4


def test_a_row_that_cannot_fit_is_named_or_skipped_after_a_few_tries(gpus, blind_probes):
    embed = model_using(lambda n: 20_000 if n == 70 else 1)
    with pytest.raises(MemoryError, match="row 70"):
        memguard.map(numbers(100), embed, batched=True)
    gpus.cards[0].refusals = 0
    ours = memguard.map(numbers(100), embed, batched=True, on_error="skip", load_from_cache_file=False)
    assert column(ours, "v") == [n for n in range(100) if n != 70]
    assert gpus.cards[0].refusals < 15


@pytest.mark.parametrize("bad_row", [0, 70], ids=["in a probe", "in the run"])
@pytest.mark.parametrize("swallowed", [False, True])
def test_a_spoiled_device_stops_the_run_even_where_rows_may_be_skipped(
    gpus, blind_probes, bad_row, swallowed
):
    weights = gpus.load(1000)

    def score(row):
        try:
            torch.cuda.stand_in.spoil() if row["n"] == bad_row else torch.cuda.stand_in.take(1)
        except RuntimeError:
            if not swallowed:
                raise
        return {"v": int(weights[0])}

    with pytest.raises(memguard.MemGuardError, match=r"spoiled the GPU.*restart"):
        memguard.map(numbers(100), score, on_error="skip")


def test_probes_in_the_kernel_leave_no_trace_in_its_state(gpus):
    order, embed = [], model_using(lambda n: 1)

    def function(batch):
        order.extend(batch["n"])
        return embed(batch)

    memguard.map(numbers(50), function, batched=True, batch_size=10)
    assert order == list(range(50))


def test_set_up_in_the_kernel_is_kept_and_its_work_is_reused(gpus, tmp_path):
    model, embed, data = torch.nn.Dropout(), model_using(lambda n: 50), saved(numbers(900), tmp_path / "data")

    def function(batch):
        model.eval()
        return embed(batch)

    for resumed in (0, 900):
        assert column(memguard.map(data, function, batched=True), "v") == list(range(900))
        assert (model.training, memguard.last_run().resumed_rows) == (False, resumed)


def test_probes_leave_a_model_that_they_changed_for_good_as_it_was(gpus):
    model, embed = torch.nn.BatchNorm1d(1), model_using(lambda n: 1)

    def function(batch):
        model.double()(torch.tensor([batch["n"] * 2]).double().T)
        return embed(batch)

    memguard.profile(numbers(50), function, batched=True)
    assert {tensor.dtype for tensor in (model.weight, model.running_mean)} == {torch.float32}
    assert model.num_batches_tracked == 0


def mover():
    model = torch.nn.Linear(1, 1)

    def embed(batch, rank=None):
        model.to(f"cuda:{(rank or 0) % torch.cuda.device_count()}")
        torch.cuda.stand_in.take(50 * len(batch["n"]), model.placed)
        print(os.getpid(), torch.cuda.stand_in.visible[model.placed].uuid, rank)
        return {"v": batch["n"]}

    return embed


def places(capsys):
    """Each process, with a card and a rank that it used."""
    return sorted(
        {tuple(line.split()) for line in capsys.readouterr().out.splitlines()}, key=lambda found: found[1]
    )


def test_a_function_that_moves_its_model_does_so_in_the_kernel_and_is_tuned_there(gpus, capsys):
    ours = memguard.map(numbers(3000), mover(), batched=True)
    assert column(ours, "v") == list(range(3000))
    assert (memguard.last_run().report.verdict, gpus.started) == ("too_big", True)
    assert places(capsys) == [(str(os.getpid()), "GPU-0", "None")]


def test_the_documented_recipe_for_several_gpus_keeps_each_rank_on_its_own(gpus, monkeypatch, capfd):
    torch.cuda.is_available()  # as nearly every notebook has
    recipe = {"batched": True, "batch_size": 16, "with_rank": True, "num_proc": torch.cuda.device_count()}
    report = memguard.profile(numbers(200), mover(), **recipe)
    assert report.verdict == "fails"
    assert 'set_start_method("spawn"' in finding(report, "cuda-in-fork").fix

    monkeypatch.setattr(
        multiprocess.context._default_context, "_actual_context", multiprocess.get_context("spawn")
    )
    ours = memguard.map(numbers(200), mover(), **recipe)
    assert column(ours, "v") == list(range(200))
    assert [found[1:] for found in places(capfd)] == [("GPU-0", "0"), ("GPU-1", "1")]
    assert (rules(memguard.last_run().report), gpus.started) == ([], False)


@pytest.mark.parametrize("probe", [True, False])
def test_a_refusal_that_the_function_swallows_is_noticed(gpus, probe):
    def score(row):
        try:
            return {"v": len(torch.cuda.stand_in.take(1))}
        except Exception:
            return {"v": None}

    torch.cuda.is_available()
    assert column(memguard.map(numbers(20), score, probe=probe), "v") == [0] * 20


@pytest.mark.parametrize(
    ("rule", "arguments", "near_miss"),
    [
        ("gpu-batch", "batch_size=1000", "batch_size=100"),
        ("cuda-in-fork", "batch_size=8, num_proc=2", "batch_size=8"),
    ],
)
def test_gpu_rules(gpus, rule, arguments, near_miss):
    notebook = Notebook(data=numbers(3000), embed=model_using(lambda n: 50))
    fix = finding(notebook.profile(f"data.map(embed, batched=True, {arguments})"), rule).fix
    for cell in (f"data.map(embed, batched=True, {near_miss})", fix):
        report = notebook.profile(cell)
        assert (report.verdict in ("fits", "tight"), rules(report)) == (True, [])


def test_set_up_beside_other_state_is_undone_whole_and_done_once(gpus):
    names = {"torch": torch, "embed": model_using(lambda n: 1), "model": torch.nn.Identity(), "ready": False}
    lines = [
        "def f(batch):",
        "global ready",
        "if not ready: ready = bool(model.register_forward_hook(lambda m, i, o: o / 2))",
    ]
    exec("\n    ".join([*lines, "return {'v': model(torch.tensor(embed(batch)['v'])).tolist()}"]), names)
    assert column(memguard.map(numbers(40), names["f"], batched=True, batch_size=10), "v") == [
        n / 2 for n in range(40)
    ]


def test_a_weight_that_a_first_call_takes_from_its_rows_comes_from_the_real_first_batch(gpus):
    layer, embed = torch.nn.Linear(1, 1, bias=False), model_using(lambda n: 1)

    def function(batch):
        if layer.bias is None:
            layer.bias = torch.nn.Parameter(torch.tensor([float(sum(batch["n"]))]))
        return embed(batch)

    memguard.map(numbers(40), function, batched=True, batch_size=10)
    assert layer.bias.item() == 45


def test_a_model_that_a_profile_loaded_does_not_stand_for_another(gpus, tmp_path):
    data, embed, model, file = (
        saved(numbers(40), tmp_path / "data"),
        model_using(lambda n: 1),
        None,
        tmp_path / "m",
    )

    def function(batch):
        nonlocal model
        model = model or torch.load(file, weights_only=False)
        return {"v": [model.weight.item() for _ in embed(batch)["v"]]}

    for step in (lambda *given, **more: None, memguard.profile):
        torch.save(saved_model := Conv1D(1, 1), file)
        model = None
        step(data, function, batched=True)
        assert memguard.map(data, function, batched=True)[0]["v"] == saved_model.weight.item()


def test_a_function_that_takes_gradients_runs_unprobed(gpus):
    layer, embed = torch.nn.Linear(1, 1), model_using(lambda n: 1)
    memguard.map(
        numbers(4), lambda batch: layer(torch.ones(1)).backward() or embed(batch), batched=True, batch_size=2
    )
    assert layer.bias.grad == 2
