"""Turn the arguments of a `map` or `filter` into a `MapCall`, refusing those that datasets would refuse."""

from __future__ import annotations

import difflib
import inspect
import numbers
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from datasets import Dataset, DatasetDict

from memguard.core.errors import MemGuardError
from memguard.core.source.quote import function_code, name_of
from memguard.core.source.site import site_of_map
from memguard.mapping.call.map_call import (
    DEFAULT_BATCH_SIZE,
    OBJECT_ARGUMENTS,
    OUR_OPTIONS,
    MapCall,
    split_of,
)


def capture_call(
    kind: str,
    data: object,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    batch_size: int | str | None = None,
) -> MapCall:
    """Binds `args` and `kwargs`, which start at the function, to the installed method.

    `batch_size` is the magic's option, which overrides the call's own.
    """
    datasets = _datasets_of(data)
    is_dict = isinstance(data, DatasetDict)
    signature = inspect.signature(getattr(DatasetDict if is_dict else Dataset, kind))
    check_names(kind, kwargs, signature.parameters)
    bound = signature.bind(data, *args, **kwargs)
    if batch_size is not None:
        bound.arguments["batch_size"] = batch_size
    named = frozenset(bound.arguments)
    bound.apply_defaults()
    arguments = dict(list(bound.arguments.items())[1:])
    function = arguments.pop("function")
    auto_batch = isinstance(arguments["batch_size"], str) and arguments["batch_size"] == "auto"
    if auto_batch:
        arguments["batch_size"] = DEFAULT_BATCH_SIZE
    _check(kind, function, arguments, auto_batch)
    named_files = arguments.get("cache_file_names")
    splits = tuple(
        split_of(
            kind,
            name,
            dataset,
            arguments,
            named_files[name] if named_files else arguments.get("cache_file_name"),
        )
        for name, dataset in datasets.items()
    )
    code = {"data": name_of(data, "dataset"), "function": function_code(function)}
    code.update(
        {name: name_of(arguments[name], name) for name in OBJECT_ARGUMENTS if arguments.get(name) is not None}
    )
    overridden = {"batch_size": arguments["batch_size"]} if auto_batch or batch_size is not None else {}
    if (site := site_of_map(kind)) is not None and site.follows_a_call:
        splits = tuple(replace(split, is_derived=True) for split in splits)
    return MapCall(kind, function, splits, is_dict, arguments, named, auto_batch, code, site, overridden)


def check_names(kind: str, given: Collection[str], known: Collection[str]) -> None:
    for name in set(given) - set(known):
        close = difflib.get_close_matches(name, [*known, *OUR_OPTIONS], n=1)
        hint = f" Did you mean {close[0]!r}?" if close and close[0] != name else ""
        raise TypeError(f"{kind}() got an unexpected keyword argument {name!r}.{hint}")


def _datasets_of(data: object) -> dict[str | None, Dataset]:
    if isinstance(data, Dataset):
        return {None: data}
    if isinstance(data, DatasetDict) and all(isinstance(split, Dataset) for split in data.values()):
        return dict(data)
    raise MemGuardError(f"The data is a {type(data).__name__}. Pass a Dataset or a DatasetDict of them.")


def _check(kind: str, function: object, arguments: Mapping[str, Any], auto_batch: bool) -> None:
    """Checks the arguments that tuning replaces, since datasets will never see them."""
    if function is not None and not callable(function):
        raise TypeError(f"{kind}() needs a function, but got a {type(function).__name__}.")
    for name in ("batch_size", "writer_batch_size", "num_proc"):
        if not isinstance(arguments[name], numbers.Integral | None):
            also = ', "auto"' if name == "batch_size" else ""
            raise MemGuardError(f"{name} is {arguments[name]!r}. Use a whole number{also} or None.")
    if (arguments["num_proc"] or 0) < 0:
        raise ValueError(f"num_proc is {arguments['num_proc']}. It must be 0 or more, or None.")
    if auto_batch and arguments.get("drop_last_batch"):
        raise MemGuardError('With batch_size="auto", drop_last_batch would drop unknown rows. Name a size.')
