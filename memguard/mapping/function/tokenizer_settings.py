"""Leave a fast tokenizer in the notebook with the truncation and padding of its latest call, as plain `map` would.

No result depends on them, since each call sets them afresh, but `save_pretrained` writes them. So they are not state.
A worker reports them with what its rows printed, and the kernel applies them in the order of the rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakValueDictionary

from memguard.core.patching import patched
from memguard.core.process.transcript import Said

CHANNEL = "tokenizer"
_SETTER = "set_truncation_and_padding"

_tokenizers: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, which a fork shares


def note(tokenizer: object) -> None:
    """Remembers a tokenizer that a function captures."""
    _tokenizers[id(tokenizer)] = tokenizer


@contextmanager
def recording(said: list[Said], row: int) -> Iterator[None]:
    """Adds to `said`, under `row`, the last settings of each tokenizer that is called."""
    called: set[int] = set()

    def on_call(original: Any, tokenizer: Any, *arguments: Any, **named: Any) -> Any:
        called.add(id(tokenizer))
        return original(tokenizer, *arguments, **named)

    owners = {base for each in _tokenizers.values() for base in type(each).__mro__ if _SETTER in vars(base)}
    with ExitStack() as patches:
        for owner in owners:
            patches.enter_context(patched(owner, _SETTER, on_call))
        yield
    for key in called & set(_tokenizers):
        backend = _tokenizers[key].backend_tokenizer
        said.append(Said(row, CHANNEL, (key, backend.truncation, backend.padding)))


def apply(said: Said) -> None:
    key, truncation, padding = said.content
    if (tokenizer := _tokenizers.get(key)) is None:
        return
    backend = tokenizer.backend_tokenizer
    if truncation is None:
        backend.no_truncation()
    else:
        backend.enable_truncation(**truncation)
    if padding is None:
        backend.no_padding()
    else:
        backend.enable_padding(**padding)
