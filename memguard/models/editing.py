"""Make the edits that fixes need in a cell or a function. Each returns the new text, or raises `CannotEdit`."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import argument, calls_in, last_name
from memguard.core.source.text import Source
from memguard.models.job import Job

_TRAINER, _ARGUMENTS = r"\w*Trainer", r"\w*TrainingArguments|SFTConfig"
_MODEL_CLASS = re.compile("Model|For[A-Z]")
_BATCH_NAMES = re.compile(r"\w*batch(_?size)?|bs|bsz", re.IGNORECASE)
_TRAINER_POSITIONS = {"model": 0, "args": 1}
_ARGMAX = "lambda logits, labels: (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)"


class _Place(NamedTuple):
    source: Source
    node: Any


class Editor:
    def __init__(self, job: Job) -> None:
        self._job, self._source = job, Source("", job.text)

    def _calls(self, pattern: str) -> list[ast.Call]:
        found = [call for call in self._source.calls if re.fullmatch(pattern, last_name(call))]
        return sorted(found, key=lambda call: (call.lineno, call.col_offset))

    def _only(self, pattern: str) -> ast.Call | None:
        return found[0] if len(found := self._calls(pattern)) == 1 else None

    def _at(self, node: ast.AST | None) -> _Place:
        if node is None:
            raise CannotEdit("the code to change was not found")
        return _Place(self._source, node)

    def _statement_of(self, node: ast.AST | None) -> _Place:
        return self._at(node and self._source.statements(node)[0])

    def _top_statement(self, line: int) -> _Place:
        line -= self._job.first_line - 1
        statements = self._job.statements(self._source.tree)
        return self._at(
            next((each for each in statements if each.lineno <= line <= (each.end_lineno or 0)), None)
        )

    def _with(self, *edits: Splice) -> str:
        return splices.applied(self._source, edits)

    def _swapped(self, node: ast.expr, text: str) -> str:
        return self._with(splices.swap(self._at(node), text))

    def _with_trainer_keywords(self, **keywords: str) -> str:
        return self._with(splices.with_keywords(self._at(self._only(_TRAINER)), **keywords))

    def _given_to_the_trainer(self, name: str) -> ast.expr | None:
        trainer = self._only(_TRAINER)
        return trainer and argument(trainer, _TRAINER_POSITIONS.get(name), name)

    def _before_the_trainer(self, *lines: str) -> str:
        return self._with(splices.before(self._statement_of(self._only(_TRAINER)), *lines))

    def on_trainer(self, *lines: str) -> str:
        """Puts lines just before the Trainer is run. In them, TRAINER stands for it."""
        for call in self._calls("train|evaluate|predict"):
            match call.func:
                case ast.Attribute(ast.Name(owner)) if "model" not in owner.lower():
                    named = [line.replace("TRAINER", owner) for line in lines]
                    return self._with(splices.before(self._statement_of(call), *named))
        raise CannotEdit("the Trainer is not run by its name")

    def training_arguments(self, **values: object) -> str:
        keywords = {name: _literal(value) for name, value in values.items()}
        if (call := self._only(_ARGUMENTS)) is not None:
            return self._with(splices.with_keywords(self._at(call), **keywords))
        if isinstance(given := self._given_to_the_trainer("args"), ast.Name):
            return self._before_the_trainer(
                *(f"{given.id}.{name} = {code}" for name, code in keywords.items())
            )
        lines = [f"TRAINER.args.{name} = {code}" for name, code in keywords.items()]
        if "per_device_train_batch_size" in values:  # a Trainer copies it when it is made
            lines.append("TRAINER._train_batch_size = TRAINER.args.train_batch_size")
        return self.on_trainer(*lines)

    def checkpointing(self, name: str, has_trainer: bool, line: int) -> str:
        if has_trainer and self._only(_ARGUMENTS):
            return self.training_arguments(**{name: True})
        enable = f'{name}_enable({{"use_reentrant": False}})'
        if has_trainer:
            return self.on_trainer(f"TRAINER.model.{enable}")
        owners = (getattr(call.func, "value", None) for call in self._calls("parameters|train"))
        model = next((owner.id for owner in owners if isinstance(owner, ast.Name)), "model")
        return self._with(splices.before(self._top_statement(line), f"{model}.{enable}"))

    def without_gradients(self, line: int) -> str:
        statement, names = (
            self._top_statement(line),
            getattr(self._job.function, "__globals__", self._job.namespace),
        )
        has_torch = "torch" in names or re.search(r"^\s*import torch$", self._job.text, re.MULTILINE)
        imports = [] if has_torch else [splices.before(statement, "import torch")]
        return self._with(*imports, *splices.under(statement, "with torch.no_grad():"))

    def batch_size(self, old: int, new: int) -> str | None:
        """Changes the first variable, or else the first argument, that gives the batch its size. None means neither."""
        for node in self._source.nodes():
            match node:
                case ast.Assign([ast.Name(name), *_], ast.Constant(size)) if (
                    size == old and _BATCH_NAMES.fullmatch(name)
                ):
                    return self._swapped(node.value, str(new))
        for call in self._calls(".*"):
            given = argument(call, None, "batch_size")
            if given is not None and getattr(given, "value", old) == old and last_name(call) != "map":
                return self._swapped(given, str(new))
        for name in (node.id for node in self._source.nodes() if isinstance(node, ast.Name)):
            value = self._job.namespace.get(name)  # of an earlier cell
            if _BATCH_NAMES.fullmatch(name) and type(value) is int and value == old:
                return f"{name} = {new}\n{self._job.text}"
        return self._slice_size(old, new)

    def _slice_size(self, old: int, new: int) -> str | None:
        """Changes both numbers of `for i in range(0, n, 64): ... rows[i:i + 64]`, if the loop has no other 64."""
        for loop in (node for node in self._source.nodes() if isinstance(node, ast.For)):
            numbers = [
                node for node in ast.walk(loop) if isinstance(node, ast.Constant) and node.value == old
            ]
            steps = [
                step for call in calls_in(loop.iter) if last_name(call) == "range" for step in call.args[2:]
            ]
            ends = [
                node.upper.right
                for node in ast.walk(loop)
                if isinstance(node, ast.Slice)
                and isinstance(node.upper, ast.BinOp)
                and ast.unparse(node) == f"{ast.unparse(loop.target)}:{ast.unparse(loop.target)} + {old}"
            ]
            if steps and ends and set(numbers) == {*steps, *ends}:
                return self._with(*(splices.swap(self._at(node), str(new)) for node in numbers))
        return None

    def argmax_first(self) -> tuple[str, bool]:
        """Also returns whether the argmax could be taken out of `compute_metrics`."""
        metrics = self._given_to_the_trainer("compute_metrics")
        name = getattr(metrics, "id", None)
        scopes = ((each, self._source.scope(each)) for each in self._calls("argmax"))
        inside = [each for each, scope in scopes if scope is metrics or getattr(scope, "name", "") == name]
        if len(inside) == 1 and (logits := self._argmax_input(inside[0])) is not None:
            # A lambda lies inside the Trainer's call, so that call is edited in a second step.
            editor = Editor(replace(self._job, text=self._swapped(inside[0], logits)))
            return editor._with_trainer_keywords(preprocess_logits_for_metrics=_ARGMAX), True
        try:
            return self._with_trainer_keywords(preprocess_logits_for_metrics=_ARGMAX), False
        except CannotEdit:
            return self.on_trainer(f"TRAINER.preprocess_logits_for_metrics = {_ARGMAX}"), False

    def _argmax_input(self, call: ast.Call) -> str | None:
        """Returns the code of the logits, if the call is over their last axis and nothing else reads them."""
        owner = getattr(call.func, "value", None)
        values = [*call.args, *(word.value for word in call.keywords)]
        logits = values.pop(0) if getattr(owner, "id", "") in ("np", "numpy") and values else owner
        if logits is None or [ast.unparse(value) for value in values] != ["-1"]:
            return None
        code, scope = ast.unparse(logits), self._source.scope(call)
        reads = [node for node in ast.walk(scope) if isinstance(getattr(node, "ctx", None), ast.Load)]
        return self._source.code(logits) if [ast.unparse(node) for node in reads].count(code) == 1 else None

    def loading(self, keywords: Mapping[str, str | None], *imports: str) -> str:
        """Changes the one `from_pretrained` of a model."""
        calls = [
            call for call in self._calls("from_pretrained") if _MODEL_CLASS.search(ast.unparse(call.func))
        ]
        if len(calls) != 1:
            raise CannotEdit("it does not load exactly one model")
        above = [splices.before(self._statement_of(calls[0]), *imports)] if imports else []
        return self._with(*above, splices.with_keywords(self._at(calls[0]), **keywords))

    def with_lora(self) -> str:
        if not isinstance(model := self._given_to_the_trainer("model"), ast.Name):
            raise CannotEdit("the Trainer's model has no name")
        return self._before_the_trainer(
            "from peft import LoraConfig, get_peft_model",
            f'{model.id} = get_peft_model({model.id}, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))',
        )


def _literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)
