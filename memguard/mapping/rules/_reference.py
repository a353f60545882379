"""Write the rules' reference page from their docstrings: python -m memguard.mapping.rules._reference"""

from __future__ import annotations

from pathlib import Path

from memguard.mapping.rules import all_rules

PAGE = Path(__file__).parents[3] / "docs" / "rules.md"
_OPENING = """# Findings

<!-- Generated from memguard/mapping/rules by `python -m memguard.mapping.rules._reference`. -->

Each finding has one of these names in `.rule`, its evidence in `.message`, and what to do in `.fix`.
`.proven` says whether that fix was run on your rows and held; see [the guide](guide.md#the-cell-to-paste).
Failures come first, then wrong results, then the largest waste. Waste is reported only when it matters: over
500 MB or a quarter of the free RAM, or over 5 s. Rules see only the rows that were probed.

A cell with no map can get three more: `large-call` for a tokenizer or extractor that is handed too much at
once, `whole-list-each-turn` for a loop that does so on every turn, and `large-file` for `torch.load`.
"""


def page() -> str:
    return _OPENING + "".join(f"\n## {name}\n\n{rule.__doc__}" for name, rule in all_rules().items())


if __name__ == "__main__":
    PAGE.write_text(page())
