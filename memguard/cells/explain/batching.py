"""Write fixes that give a model fewer rows at a time, and choose the sizes that are worth trying."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from memguard.cells.explain import editing, row_wise
from memguard.cells.explain.editing import Fix
from memguard.cells.explain.gradient_flow import needs_gradients
from memguard.cells.explain.loops import Loop, running_loops
from memguard.cells.explain.model_run import GENERATION, ModelRun, parameters, submodules, weight_bytes
from memguard.cells.explain.row_wise import Chain
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import attribute, entries_of, is_tensor, shape_of
from memguard.core.libraries import is_instance
from memguard.core.objects.footprints import Use
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import argument, calls_in, last_name, names_bound, names_read
from memguard.core.units import count_text

_MOST_FOR_INFERENCE = 256  # rows; a larger batch is seldom faster
_UNSEEN = 2  # times what was seen, for the part of the pass that the error cut off
_UNTESTED_SHARE = 1 / 4  # of the estimate, for a size that cannot be tried
_BYTES_A_LOGIT = 12  # the logits, their softmax and its gradient, in float32
_ADAM_COPIES = 3  # of the trained weights: their gradients, and two moments
_OF_A_STEP = frozenset({"zero_grad", "backward", "step"})


def sizes(run: ModelRun, need: float | None = None) -> Iterator[tuple[int, bool]]:
    """Yields batch sizes from the largest that may fit down to 1, each with whether it needs a proof."""
    scene, room, most = run.scene, run.scene.available, run.rows // 2
    if need is None:
        need = _UNSEEN * scene.working
        if run.trains:
            need = max(need, scene.working / run.share_of_layers)
        if run.has_tokens and (head := attribute(run.model, "lm_head")) is not None:
            need += _BYTES_A_LOGIT * run.batch.numel() * (attribute(head, "out_features") or 0)
    if run.trains:
        trained = weight_bytes([each for each in parameters(run.model) if each.requires_grad])
        room -= max(_ADAM_COPIES * trained - scene.held(Use.GRADIENTS, Use.OPTIMIZER), 0)
    else:
        most = min(most, _MOST_FOR_INFERENCE)
    estimate = max(run.rows * room / need, 1)
    for power in range(int(math.log2(max(min(estimate, most), 1))), -1, -1):
        is_large = power > 0 and 2**power > _UNTESTED_SHARE * estimate
        yield 2**power, is_large or run.seems_to_validate  # its no_grad may break the training beside it


def smaller_batches(run: ModelRun, effect: str, extra: list[Splice] | None = None) -> Iterator[Fix]:
    """Edits whatever sets the batch size. `effect` may have a {rows}."""
    for size, needs_proof in sizes(run):
        yield Fix(
            effect.format(rows=count_text(size, "row")),
            [*_with_batch_size(run, size), *(extra or [])],
            needs_proof,
        )


def setting_of(run: ModelRun) -> str:
    if run.trainer is None:
        return "the batch size"
    return f"per_device_{'train' if run.trains else 'eval'}_batch_size"


def _with_batch_size(run: ModelRun, size: int) -> list[Splice]:
    scene = run.scene
    if run.trainer is not None:
        return with_trainer_argument(run, setting_of(run), size)
    if run.call is None and (call := scene.operation) and isinstance(call.node, ast.Call):
        is_in_a_pipeline = any(map(scene.library_frames, ("transformers.pipelines", "sentence_transformers")))
        if is_in_a_pipeline or argument(call.node, None, "batch_size"):
            return [splices.with_keywords(call, batch_size=str(size))]
    if loop := batch_loop(run):
        return _with_loop_size(scene, loop, size)
    if run.trains and run.call is not None:
        return _in_steps(run, run.call, size)
    raise CannotEdit("nothing that sets the batch size was found")


def _in_steps(run: ModelRun, call: Site, size: int) -> list[Splice]:
    """Puts a loop over slices around a training step that takes all the rows at once."""
    body = getattr(call.statement.parent, "body", [])
    calls = [set(map(last_name, calls_in(statement))) for statement in body]
    places = [place for place, names in enumerate(calls) if names & _OF_A_STEP]
    if call.statement.node not in body or _OF_A_STEP.difference(*calls):
        raise CannotEdit("the step is not in one block")
    places.append(body.index(call.statement.node))
    step = body[min(places) : max(places) + 1]
    backward = next(statement for statement, names in zip(body, calls) if "backward" in names)
    if isinstance(backward, ast.For | ast.While) or backward.lineno < call.statement.node.lineno:
        raise CannotEdit("the backward pass is not this call's")
    if any(sum(name in names for names in calls) > 1 for name in ("step", "backward")):
        raise CannotEdit("more than the optimizer steps here")
    made, at = names_bound(*step), editing.fresh_name(run.scene, "at")
    inputs = [
        call.at(each)
        for statement in step
        for each in ast.walk(statement)
        if isinstance(each, ast.Name)
        and each.id not in made
        and shape_of(call.frame.value(each))[:1] == (run.rows,)
    ]
    if not names_read(call.node) & {each.code for each in inputs}:
        raise CannotEdit("the model's rows are made in the step")
    others = [each for each in calls_in(*step) if ast.dump(each.func) == ast.dump(call.node.func)]
    if any(not names_read(each) & {*(given.code for given in inputs), *made} for each in others):
        raise CannotEdit("the step also calls the model on other rows")
    edits = [splices.swap(each, f"{each.code}[{at}:{at} + {size}]") for each in inputs]
    header = f"for {at} in range(0, len({inputs[0].code}), {size}):"
    return [*splices.under(call.at(step[0]), header, step[-1]), *edits]


def batch_loop(run: ModelRun) -> Loop | None:
    """Returns the loop that cuts the rows into this batch."""
    for loop in reversed(running_loops(run.scene)):
        items = loop.frame.value(loop.iterable)
        if is_instance(items, "torch.utils.data", "DataLoader"):
            return loop if (attribute(items, "batch_size") or 0) >= run.rows else None
        if type(items) is range and items.step >= run.rows:
            return loop
    return None


def _with_loop_size(scene: Scene, loop: Loop, size: int) -> list[Splice]:
    assert loop.iterable is not None
    if type(loop.frame.value(loop.iterable)) is range:
        return _with_range_step(scene, loop, size)
    return [_with_loader_size(scene, loop.at(loop.iterable), size)]


def _with_loader_size(scene: Scene, loader: Site, size: int) -> Splice:
    home, made = editing.running_statement(scene), editing.origin(scene, loader)
    if isinstance(made.node, ast.Name):  # it is a function's argument
        name = scene.name_of(loader.frame.value(loader.node)).strip("`")
        made = editing.origin(scene, home.at(ast.Name(name, lineno=home.frame.line)))
    if not (isinstance(made.node, ast.Call) and last_name(made.node) == "DataLoader"):
        raise CannotEdit("the loader's own call was not found")
    if (given := argument(made.node, 1, "batch_size")) is None:
        return splices.with_keywords(made, batch_size=str(size))
    # Other code may count by the same constant, so it must not be left at the old size.
    if made.source is home.source:
        constant = editing.origin(scene, made.at(given))
        if constant.source is made.source and isinstance(constant.node, ast.Constant):
            return splices.swap(constant, str(size))
    return splices.swap(made.at(given), str(size))


def _with_range_step(scene: Scene, loop: Loop, size: int) -> list[Splice]:
    if not isinstance(loop.iterable, ast.Call) or len(loop.iterable.args) < 3:
        raise CannotEdit("the range is made elsewhere")
    step = loop.at(loop.iterable.args[2])
    if isinstance(step.node, ast.Name):
        made = editing.origin(scene, step)
        if made.source is loop.source and isinstance(made.node, ast.Constant):
            return [splices.swap(made, str(size))]
        return [splices.before(loop, f"{step.code} = {size}")]
    bounds = [each.upper for each in ast.walk(loop.node) if isinstance(each, ast.Slice) and each.upper]
    same = [each for bound in bounds for each in ast.walk(bound) if ast.dump(each) == ast.dump(step.node)]
    if not same:
        raise CannotEdit("the loop's slices were not found")
    return [splices.swap(loop.at(each), str(size)) for each in (step.node, *same)]


def trainer_name(run: ModelRun) -> str:
    names = (name for name, value in run.scene.namespace.items() if value is run.trainer and name[0] != "_")
    if name := next(names, ""):
        return name
    raise CannotEdit("the Trainer has no name")


def call_that_made(run: ModelRun, value: object) -> Site | None:
    """Finds the one call of this value's class in the running cell or function."""
    for frame in reversed(run.scene.frames_outside_models()):
        if len(found := [call for call in frame.calls if frame.value(call.func) is type(value)]) == 1:
            return Site(frame, found[0])
    return None


def with_trainer_argument(run: ModelRun, name: str, value: int) -> list[Splice]:
    if call := call_that_made(run, attribute(run.trainer, "args")):
        return [splices.with_keywords(call, **{name: str(value)})]
    trainer = trainer_name(run)
    lines = [f"{trainer}.args.{name} = {value}"]
    if name == "per_device_train_batch_size":
        lines.append(f"{trainer}._train_batch_size = {trainer}.args.train_batch_size  # its own copy of that")
    return [splices.before(editing.running_statement(run.scene), *lines)]


def without_gradients(run: ModelRun) -> list[Splice]:
    """Puts the cell's statement under no_grad, or where the rest of it trains, the innermost loop or one statement."""
    from_cell, loops = editing.running_statement(run.scene), running_loops(run.scene)
    torch, imports = editing.imported(run.scene, "torch")
    statement = loops[-1] if loops and not attribute(run.model, "training") else from_cell
    if run.call is not None and needs_gradients(statement):
        frames = [frame for frame in run.scene.frames_outside_models() if frame.statements]
        running = (Site(frame, frame.statements[0]) for frame in frames)
        statement = next((each for each in running if not needs_gradients(each)), run.call.statement)
    return [*imports, *splices.under(statement, f"with {torch}.no_grad():")]


def in_batches(run: ModelRun, need: float | None = None) -> Iterator[Fix]:
    """Splits one call of the model on all the rows into several."""
    if run.call is None:
        return
    if any(attribute(module, "batch_first") is False for module in submodules(run.model)):
        return
    extra = without_gradients(run) if run.may_keep_graphs else []
    same = "Each row's output is the same up to rounding, unless the model mixes rows or has dropout on."
    if run.phase == GENERATION:
        same = "The output is padded to its longest row, as before. Sampled tokens will be other ones."
    for size, needs_proof in sizes(run, need):
        edits, note = _split(run, run.call, size)
        kept = " and keeps no gradients" if extra else ""
        yield Fix(
            f"It takes {count_text(size, 'row')} at a time{kept}. {same}{note}", [*edits, *extra], needs_proof
        )


def _split(run: ModelRun, call: Site, size: int) -> tuple[list[Splice], str]:
    """Returns the edits, and a sentence on any variable that they do away with."""
    hoisted, inner, loop = _sliced_arguments(run, call, size)
    torch, imports = editing.imported(run.scene, "torch")
    one_batch = splices.code_with(call, inner)
    if run.phase == GENERATION:
        return [*imports, *hoisted, _joined_tokens(run, call, one_batch, loop, torch)], ""
    first, second = Chain(call, 2, is_torch=True), None
    if any(is_instance(each, "transformers", "PreTrainedModel") for each in submodules(run.model)[:3]):
        if field := _field_of(call):
            first = Chain(field, 2, is_torch=True)
        elif (use := row_wise.only_use(call)) and (field := _field_of(use)):
            second = Chain(field, 2, is_torch=True, is_smaller=True)
        else:
            return [*imports, *hoisted, _joined_fields(run, call, f"[{one_batch} {loop}]", torch)], ""
    found = row_wise.chunked(run.scene, first, inner, loop, second)
    return [*hoisted, *found.edits], found.note


def _joined_tokens(run: ModelRun, call: Site, one_batch: str, loop: str, torch: str) -> Splice:
    if argument(call.node, None, "return_dict_in_generate"):
        raise CannotEdit("its output is no tensor")
    if given := argument(call.node, None, "pad_token_id"):
        padding = call.at(given).code
    else:
        settings = attribute(run.model, "generation_config")
        tokens = (attribute(settings, name) for name in ("pad_token_id", "eos_token_id"))
        padding = next((str(token) for token in tokens if type(token) is int), "0")
    row = editing.fresh_name(run.scene, "row")
    rows = f"[{row} {loop} for {row} in {one_batch}]"
    return splices.swap(
        call, f"{torch}.nn.utils.rnn.pad_sequence({rows}, batch_first=True, padding_value={padding})"
    )


def _field_of(output: Site) -> Site | None:
    """Returns `output.logits` or `output[0]`, where the code goes on to that."""
    match output.parent:
        case ast.Attribute(_, name) if name not in ("loss", "hidden_states", "attentions", "past_key_values"):
            return output.at(output.parent)
        case ast.Subscript(_, ast.Constant()):
            return output.at(output.parent)
    return None


def _joined_fields(run: ModelRun, call: Site, parts: str, torch: str) -> Splice:
    name, given = editing.assigned_name(call), {*run.inputs, *(word.arg for word in call.node.keywords)}
    if not name or given & {"labels", "output_hidden_states"}:
        raise CannotEdit("not all of the output can be joined")
    joined = f"{torch}.cat([each[key] for each in {name}])"
    fields = f"{{key: {joined} for key, value in {name}[0].items() if {torch}.is_tensor(value)}}"
    indent = " " * call.statement.node.col_offset
    return splices.swap(call, f"{parts}\n{indent}{name} = type({name}[0])(**{fields})")


def _sliced_arguments(run: ModelRun, call: Site, size: int) -> tuple[list[Splice], list[Splice], str]:
    """Returns statements that name the inputs, edits that slice each in the call, and the `for` over the slices."""
    at = editing.fresh_name(run.scene, "at")
    rows = f"[{at}:{at} + {size}]"
    hoisted, inner, counts = [], [], []
    given = [*enumerate(call.node.args), *((word.arg, word.value) for word in call.node.keywords)]
    for key, node in given:
        site, value = call.at(node), call.frame.value(node)
        if run.phase == GENERATION and key in (0, "inputs"):
            key = "input_ids"
        if key is not None and not (key in run.inputs and run.inputs[key].shape[:1] == (run.rows,)):
            continue
        if key is None and value is not None and not all(map(is_tensor, entries_of(value).values())):
            raise CannotEdit("not all of its inputs are tensors")
        name = splices.tight(site)
        if calls_in(node):  # it must not run again for each batch
            wanted = f"all_{key}" if isinstance(key, str) else f"all_rows{key or ''}"
            name = editing.fresh_name(run.scene, wanted)
            hoisted.append(splices.before(call.statement, f"{name} = {site.code}"))
        if key is None:  # it is given as **name
            main = next(each for each, tensor in run.inputs.items() if tensor is run.batch)
            inner.append(splices.swap(site, f"{{key: value{rows} for key, value in {name}.items()}}"))
            counts.append(f"{name}[{main!r}]")
        else:
            inner.append(splices.swap(site, f"{name}{rows}"))
            counts.append(name)
    if not inner:
        raise CannotEdit("its rows were not found among the arguments")
    return hoisted, inner, f"for {at} in range(0, len({counts[0]}), {size})"
