"""The card of an out-of-memory error with models, in RAM and on a stand-in card."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from benchmarks import explain
from memguard.core.objects.footprints import RAM, Sizer, Use
from tests.cells.explained import CASES, assert_explained, chosen, start_kernel

MB = 10**6


@pytest.fixture
def kernel(tmp_path):
    with start_kernel("model", tmp_path) as kernel:
        yield kernel


def assert_rewrites_do_no_harm(kernel):
    unseen = {case.title.partition(":")[0]: case for case in explain.read_cases(explain.UNSEEN)}
    assert_explained(kernel, unseen["a model for each trial"])
    assert_explained(kernel, unseen["training batch too large"])
    assert "pasting trains it further" in assert_explained(kernel, unseen["validation losses kept"]).shown
    build = "model = nn.Linear(2500, 2500).to(device)"
    for earlier, cell in (
        ("best = {'model': model, 'score': 0.9}", build),
        ("model", f"{build}\nprint(_)"),
    ):
        case = explain.Case(
            "no rewrite", "built-again", kind="gpu", room=40, before=[build, earlier], cell=cell
        )
        assert_explained(kernel, case)


SWITCHED_OFF = """net, X = nn.Sequential(nn.Linear(16, 1024), nn.Linear(1024, 4)), torch.randn(80_000, 16)
def run_epoch(rows, train):
    loss = net(rows).sum()
    if train:
        loss.backward()
run_epoch(X[:64], train=True)
run_epoch(X, train=False)"""


def assert_validation_is_told_from_training(kernel):
    for case in CASES:
        if case.title.startswith("validation") and case.kind == "model" and case.cause != "kept-graphs":
            assert_explained(kernel, case)
    outcome = explain.attempt(kernel, explain.Case("switched off", kind="model", cell=SWITCHED_OFF))
    assert (outcome.rule, outcome.paste_failure) == ("whole-corpus", "")


@pytest.mark.timeout(900)
def test_cells_in_ram_get_their_causes_and_then_those_on_a_card(kernel):
    """One test, since importing the libraries for a second kernel would take as long as the cases do."""
    cases = chosen("model")
    assert assert_explained(kernel, next(case for case in cases if case.cause == "long-row")).is_proven
    assert_validation_is_told_from_training(kernel)
    # Pasting each rewrite checks it, and a proof of each would double the time.
    kernel.must_run("_proof.SECONDS = 0")
    for case in cases:
        assert_explained(kernel, case)
    kernel.must_run(f"{explain.GPU}\n_kept.update(device=device, stand_in_tensors=stand_in_tensors)")
    for case in chosen("gpu"):
        assert_explained(kernel, case)
    assert_rewrites_do_no_harm(kernel)
    explain.prepare(kernel, next(case for case in chosen("gpu") if case.cause == "training-batch"))
    step = "model(torch.ones(90_000, 16).to(device))"
    handled = kernel.must_run(f"try:\n    {step}\nexcept torch.OutOfMemoryError:\n    print('handled')")
    assert handled.text == "handled\n"
    for cell in (step, f"%%memguard\n{step}"):
        execution = kernel.run(cell)
        (error,), (card,) = execution.of_type("error"), execution.of_type("display_data")
        assert (error["ename"], error["evalue"][:19]) == ("OutOfMemoryError", "CUDA out of memory.")
        assert "memguard" not in error["evalue"]
        assert "Out of memory on GPU 0" in card["data"]["text/html"]
        assert kernel.value("card.allocated") < MB
    kernel.must_run("torch.ones(5_000_000).to(device).sum().item()")
    # The card has 2 MB of fragments too.
    assert "22 MB  torch's cache" in kernel.must_run("%memguard status").text
    assert "20 MB on GPU 0" in kernel.must_run("%memguard free").text


def test_a_model_its_gradients_its_optimizer_and_a_graph_are_told_apart():
    model = torch.nn.Sequential(torch.nn.Linear(500, 500, bias=False), torch.nn.Tanh())
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(500)).sum().backward()
    optimizer.step()
    loss = model(torch.ones(1000, 500)).sum()
    for _ in range(2):  # the first reading must leave nothing that hides a graph from the second
        sizer = Sizer()
        held = [sizer.add(each) for each in (model, optimizer, loss)]
        found = [
            held[0].at(RAM, Use.WEIGHTS),
            held[0].at(RAM, Use.GRADIENTS),
            held[1].at(RAM),
            held[2].at(RAM, Use.GRAPH),
        ]
        assert found == pytest.approx([MB, MB, 2 * MB, 4 * MB], rel=0.02)


def test_sizing_runs_no_hook_no_checkpointed_code_and_no_subclass():
    calls = []

    class Noisy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            calls.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    def block(rows):
        calls.append(block)
        return rows.tanh()

    rows = torch.ones(250_000, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: calls.append(each) or each):
        hooked = rows.exp().sum()
    values = [hooked, checkpoint(block, rows, use_reentrant=False), torch.ones(250_000).as_subclass(Noisy)]
    calls.clear()
    assert Sizer().add(values).at(RAM) == pytest.approx(4 * MB, rel=0.05)
    assert calls == []
