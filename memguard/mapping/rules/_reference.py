"""Write the rules' reference page from their docstrings: python -m memguard.mapping.rules._reference"""

from __future__ import annotations

from pathlib import Path

from memguard.mapping.rules import all_rules

PAGE = Path(__file__).parents[3] / "docs" / "rules.md"
_OPENING = """# Findings

<!-- Generated from memguard/mapping/rules by `python -m memguard.mapping.rules._reference`. -->

These are the findings of a map. Each has one of these names in `.rule`, its evidence in `.message`, and what to do in
`.fix`. `.proven` says whether that fix [was run on your rows](guide.md#the-cell-to-paste) and held.

Rules see only the rows that were probed. A report lists failures, then wrong results, then the largest waste. Waste
counts from 5 s, or from a quarter of the free RAM (at least 50 MB, at most 500 MB).

Outside a map there are three more: `large-call` for a tokenizer or extractor that is handed too much at once,
`whole-list-each-turn` for a loop that does so on every turn, and `large-file` for `torch.load`. A cell that ran out of
memory has [its own causes](errors.md#causes).

Each rule's [own file](../memguard/mapping/rules) opens with why it matters.

| Rule | Cause | Fix |
|---|---|---|
"""


def page() -> str:
    return _OPENING + "".join(_row(name, rule.__doc__ or "") for name, rule in all_rules().items())


def _row(name: str, docstring: str) -> str:
    """Takes the first paragraph and the last. The one between them stays beside the rule."""
    cause, *_, fix = (" ".join(part.split()) for part in docstring.split("\n\n"))
    fix = fix.removeprefix("Fix: ")
    return f"| `{name}` | {cause} | {fix[0].upper()}{fix[1:]} |\n"


if __name__ == "__main__":
    PAGE.write_text(page())
