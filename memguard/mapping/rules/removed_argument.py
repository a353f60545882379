"""The code uses something that transformers 5 has removed.

`batch_encode_plus` and `encode_plus` are gone. `pad_to_max_length` is ignored, so rows come out ragged; in 4.57 it
raises.

Fix: call the tokenizer itself, with `padding="max_length"`.
"""

from __future__ import annotations

import re

from memguard.core.source.fixes import Advice, Difference
from memguard.core.source.preprocessors import IGNORED_ARGUMENT
from memguard.mapping.rules._evidence import FAILURE, WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import with_keywords

_METHOD = re.compile(r"has no attribute '?((?:batch_)?encode_plus)")


def check(evidence: Evidence) -> Advice | None:
    for seen in evidence.seen("text"):
        if seen.arguments.get("pad_to_max_length") and seen.settings["ignores_pad_to_max_length"]:
            why = "Rows are padded to max_length, as was meant."
            fixes = with_keywords(
                seen, why, Difference(mends=True), pad_to_max_length=None, padding="max_length"
            )
            return Advice(
                f"On {seen.place}, {IGNORED_ARGUMENT}", 'Use padding="max_length".', WRONG_RESULT, fixes
            )
    return for_missing_method(evidence.failure.error_text) if evidence.failure else None


def for_missing_method(error: str) -> Advice | None:
    if (method := _METHOD.search(error)) is None:
        return None
    return Advice(
        f"{method[1]} was removed in transformers 5.",
        f"Call the tokenizer itself: tokenizer.{method[1]}(texts, ...) becomes tokenizer(texts, ...). "
        'With it, pad_to_max_length=True becomes padding="max_length".',
        FAILURE,
    )
