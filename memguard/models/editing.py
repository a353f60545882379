"""The edits that fixes make to a cell or a function. Each returns the new text, or None if it has no place."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Mapping

from memguard.core.source.edits import CannotEdit, edited
from memguard.core.source.fixes import CallEdit, Swap
from memguard.core.source.text import Source
from memguard.models.job import Job, name_called

_ARGUMENTS = re.compile(r"\w*TrainingArguments|SFTConfig")
_BATCH_NAMES = re.compile(r"\w*batch(_?size)?|bs|bsz", re.IGNORECASE)
_TRAINER_PARAMETERS = ("model", "args", "data_collator")


class Editor:
    def __init__(self, job: Job) -> None:
        self._job, self._source = job, Source("", job.text)

    def calls(self, pattern: str | re.Pattern[str]) -> list[ast.Call]:
        found = [call for call in self._source.calls if re.fullmatch(pattern, name_called(call))]
        return sorted(found, key=lambda call: (call.lineno, call.col_offset))

    def _only(self, pattern: str | re.Pattern[str]) -> ast.Call | None:
        return found[0] if len(found := self.calls(pattern)) == 1 else None

    def _with_keywords(self, call: ast.Call | None, keywords: Mapping[str, str | None]) -> str | None:
        if call is None:
            return None
        try:
            return edited(self._source, [CallEdit(self._source.spot(call), keywords)])
        except CannotEdit:
            return None

    def _swapped(self, node: ast.expr, text: str) -> str:
        return edited(self._source, [Swap(self._source.spot(node), text)])

    def _before(self, statement: ast.stmt | None, lines: str, text: str | None = None) -> str | None:
        """`text` is the job's own, with any edits at or after the statement."""
        if statement is None:
            return None
        start, text = self._source.whole_lines(statement)[0], text or self._job.text
        if start and text[start - 1] != "\n":  # it shares its line
            return None
        margin = text[start : start + statement.col_offset]
        return text[:start] + textwrap.indent(f"{lines}\n", margin) + text[start:]

    def _statement_of(self, node: ast.AST | None) -> ast.stmt | None:
        return None if node is None else self._source.statements(node)[0]

    def _top_statement(self, line: int) -> ast.stmt | None:
        line -= self._job.first_line - 1
        statements = self._job.statements(self._source.tree)
        return next((each for each in statements if each.lineno <= line <= (each.end_lineno or 0)), None)

    def _argument(self, call: ast.Call | None, name: str) -> ast.expr | None:
        if call is None:
            return None
        by_keyword = (word.value for word in call.keywords if word.arg == name)
        return next(by_keyword, dict(zip(_TRAINER_PARAMETERS, call.args)).get(name))

    def on_trainer(self, lines: str) -> str | None:
        """Puts lines just before the Trainer is run. In them, TRAINER stands for it."""
        runs = [call for call in self.calls("train|evaluate|predict") if isinstance(call.func, ast.Attribute)]
        owners = [(call, self._source.code(call.func.value)) for call in runs]  # type: ignore[attr-defined]
        named = [
            (call, owner) for call, owner in owners if owner.isidentifier() and "model" not in owner.lower()
        ]
        return (
            self._before(self._statement_of(named[0][0]), lines.replace("TRAINER", named[0][1]))
            if named
            else None
        )

    def training_arguments(self, **values: object) -> str | None:
        if (call := self._only(_ARGUMENTS)) is not None:
            return self._with_keywords(call, {name: _literal(value) for name, value in values.items()})
        given = self._argument(trainer := self._only(r"\w*Trainer"), "args")
        owner = given.id if isinstance(given, ast.Name) else "TRAINER.args"
        lines = "\n".join(f"{owner}.{name} = {_literal(value)}" for name, value in values.items())
        if isinstance(given, ast.Name):
            return self._before(self._statement_of(trainer), lines)
        if "per_device_train_batch_size" in values:  # a Trainer copies it when it is made
            lines += "\nTRAINER._train_batch_size = TRAINER.args.train_batch_size"
        return self.on_trainer(lines)

    def checkpointing(self, name: str, has_trainer: bool, line: int) -> str | None:
        if has_trainer and self._only(_ARGUMENTS):
            return self.training_arguments(**{name: True})
        enable = f'{name}_enable({{"use_reentrant": False}})'
        if has_trainer:
            return self.on_trainer(f"TRAINER.model.{enable}")
        owners = (getattr(call.func, "value", None) for call in self.calls("parameters|train"))
        model = next((owner.id for owner in owners if isinstance(owner, ast.Name)), "model")
        return self._before(self._top_statement(line), f"{model}.{enable}")

    def without_gradients(self, line: int) -> str | None:
        if (statement := self._top_statement(line)) is None:
            return None
        start, stop = self._source.whole_lines(statement)
        text = (
            self._job.text[:start]
            + textwrap.indent(self._job.text[start:stop], "    ")
            + self._job.text[stop:]
        )
        has_long_string = any(
            isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno
            for node in ast.walk(statement)
        )
        opening = "with torch.no_grad():" if self._knows("torch") else "import torch\nwith torch.no_grad():"
        if has_long_string or (start and text[start - 1] != "\n"):
            return None
        return text[:start] + textwrap.indent(f"{opening}\n", " " * statement.col_offset) + text[start:]

    def _knows(self, module: str) -> bool:
        names = getattr(self._job.function, "__globals__", self._job.namespace)
        return (
            module in names or re.search(rf"^\s*import {module}$", self._job.text, re.MULTILINE) is not None
        )

    def batch_size(self, old: int, new: int) -> str | None:
        """Changes the first variable, or else the first argument, that gives the batch its size."""
        for node in self._source.nodes():
            if (
                isinstance(node, ast.Assign)
                and isinstance(node.value, ast.Constant)
                and node.value.value == old
                and _BATCH_NAMES.fullmatch(getattr(node.targets[0], "id", ""))
            ):
                return self._swapped(node.value, str(new))
        for call in self.calls(".*"):
            given = next((word.value for word in call.keywords if word.arg == "batch_size"), None)
            if given is not None and getattr(given, "value", old) == old and name_called(call) != "map":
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
            ranges = (node for node in ast.walk(loop.iter) if node in self.calls("range"))
            steps = [step for call in ranges if isinstance(call, ast.Call) for step in call.args[2:]]
            ends = [
                node.upper.right
                for node in ast.walk(loop)
                if isinstance(node, ast.Slice)
                and isinstance(node.upper, ast.BinOp)
                and ast.unparse(node) == f"{ast.unparse(loop.target)}:{ast.unparse(loop.target)} + {old}"
            ]
            if steps and ends and set(numbers) == {*steps, *ends}:
                return edited(self._source, [Swap(self._source.spot(node), str(new)) for node in numbers])
        return None

    def argmax_first(self) -> tuple[str, bool] | None:
        """Also returns whether the argmax could be taken out of `compute_metrics`."""
        reduce = "lambda logits, labels: (logits[0] if isinstance(logits, tuple) else logits).argmax(-1)"
        trainer = self._only(r"\w*Trainer")
        metrics = self._argument(trainer, "compute_metrics")
        name = getattr(metrics, "id", None)
        scopes = ((each, self._source.scope(each)) for each in self.calls("argmax"))
        inside = [each for each, scope in scopes if scope is metrics or getattr(scope, "name", "") == name]
        if len(inside) == 1 and (logits := self._argmax_input(inside[0])) is not None:
            editor = Editor(Job(self._swapped(inside[0], logits), {}, self._job.function))
            text = editor._with_keywords(
                editor._only(r"\w*Trainer"), {"preprocess_logits_for_metrics": reduce}
            )
            return (text, True) if text else None
        text = self._with_keywords(trainer, {"preprocess_logits_for_metrics": reduce})
        text = text or self.on_trainer(f"TRAINER.preprocess_logits_for_metrics = {reduce}")
        return (text, False) if text else None

    def _argmax_input(self, call: ast.Call) -> str | None:
        """Returns the code of the logits, if the call is over their last axis and nothing else reads them."""
        owner, values = (
            getattr(call.func, "value", None),
            [*call.args, *(word.value for word in call.keywords)],
        )
        logits = values.pop(0) if getattr(owner, "id", "") in ("np", "numpy") and values else owner
        if logits is None or [ast.unparse(value) for value in values] != ["-1"]:
            return None
        code, scope = ast.unparse(logits), self._source.scope(call)
        reads = [node for node in ast.walk(scope) if isinstance(getattr(node, "ctx", None), ast.Load)]
        return self._source.code(logits) if [ast.unparse(node) for node in reads].count(code) == 1 else None

    def loading(self, keywords: Mapping[str, str | None], imports: str = "") -> str | None:
        """Changes the one `from_pretrained` of a model."""
        calls = [
            call
            for call in self.calls("from_pretrained")
            if re.search("Model|For[A-Z]", ast.unparse(call.func))
        ]
        text = self._with_keywords(calls[0], keywords) if len(calls) == 1 else None
        return self._before(self._statement_of(calls[0]), imports, text) if text and imports else text

    def with_lora(self) -> str | None:
        model = self._argument(trainer := self._only(r"\w*Trainer"), "model")
        if not isinstance(model, ast.Name):
            return None
        lines = (
            "from peft import LoraConfig, get_peft_model\n"
            f'{model.id} = get_peft_model({model.id}, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))'
        )
        return self._before(self._statement_of(trainer), lines)


def _literal(value: object) -> str:
    return f'"{value}"' if isinstance(value, str) else repr(value)
