"""Parse the magic's first line. One parser gives both the options and the `?` help."""

from __future__ import annotations

import argparse
import difflib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from memguard.core.errors import MemGuardError
from memguard.core.options import ENGINES, ON_ERROR, Options, read_options

COMMANDS = ("run", "profile", "preflight", "status", "free", "clean", "on", "off")
_WORD = re.compile(r"""\s*((?:[^\s'"]|'[^']*'|"[^"]*")+)""")

_UNIT = re.compile(r"\s+([kmgt]i?b|bytes)(?!\S)", re.IGNORECASE)

_REST_OF_A_CARD = re.compile(r"\s+\w?\d+(GB)?(?!\S)", re.IGNORECASE)  # as in RTX 3060 or A100 80GB


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise MemGuardError(f"{message}. See %memguard? for the options.")


def _batch_size(text: str) -> int | str:
    if text != "auto" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f'{text!r} is neither "auto" nor a number of rows')
    return text if text == "auto" else int(text)


PARSER = _Parser(usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
PARSER.add_argument(
    "--memory-limit", metavar="SIZE", help="ceiling on the kernel and its workers, such as 12GB"
)
PARSER.add_argument("--gpu-memory-limit", metavar="SIZE", help="GPU memory to plan for, such as 15GB")
PARSER.add_argument(
    "--batch-size", metavar="auto|ROWS", type=_batch_size, help="replace the call's batch_size"
)
PARSER.add_argument("--output", metavar="DIR|URL", help="save the result where load_from_disk can open it")
PARSER.add_argument(
    "--on-error", choices=ON_ERROR, default="raise", help="skip leaves out the rows that fail"
)
PARSER.add_argument("--engine", choices=ENGINES, default="auto", help="where the function runs")
PARSER.add_argument(
    "--no-probe", action="store_true", help="call the function exactly once a row; no forecast"
)
PARSER.add_argument("--row-timeout", metavar="SECONDS", type=float, help="a row that takes longer has failed")
_TAKES_VALUE = {action.option_strings[0]: action.nargs != 0 for action in PARSER._actions}


@dataclass(frozen=True)
class MagicLine:
    """This is a magic's first line, parsed."""

    command: str
    options: Options
    batch_size: int | str | None
    statement: str  # what follows the options, untouched
    words: tuple[str, ...]  # the options
    everything: bool = False  # clean's --all
    gpu: str | None = None  # preflight's --gpu


def parse_line(line: str, defaults: Sequence[str] = ()) -> MagicLine:
    """Parse a magic's first line. `defaults` are the words of `%memguard on`, which a cell's own options override."""
    command, words, rest, everything, gpu = None, [], line, False, None
    while match := _WORD.match(rest):
        word = match[1]
        if word in ("--help", "-h") and command is None:
            command = "help"
        elif word in COMMANDS and command is None:
            command = word
        elif word == "--all" and command == "clean":
            everything = True
        elif word.partition("=")[0] == "--gpu":
            gpu, match = _card(rest, match)
        elif word.startswith("--"):
            name = word.partition("=")[0]
            if name not in _TAKES_VALUE:
                raise MemGuardError(f"{name} is not an option.{suggestion(name, list(_TAKES_VALUE))}")
            words.append(_unquote(word))
            if _TAKES_VALUE[name] and "=" not in word and (value := _WORD.match(rest, match.end())):
                words.append(_unquote(value[1]))
                match = value
            if name.endswith("memory-limit") and (unit := _UNIT.match(rest, match.end())):
                words[-1] += unit[1]  # as in "2 GB", which is how we print a size
                match = unit
        else:
            break
        rest = rest[match.end() :]
    statement = rest.strip()
    _check_preflight(command, gpu, words)
    words = words if command == "on" else [*defaults, *words]
    statement = "" if statement.startswith("#") else statement
    return replace(
        line_of(PARSER.parse_args(words), command or "", statement, words), everything=everything, gpu=gpu
    )


def _card(text: str, match: re.Match[str]) -> tuple[str, re.Match[str]]:
    """Returns the value of --gpu, and the match of its last word."""
    name = match[1].partition("=")[2]
    if not name:
        if (value := _WORD.match(text, match.end())) is None or value[1].startswith("--"):
            raise MemGuardError("--gpu needs the name of a card, such as T4.")
        name, match = value[1], value
    if more := _REST_OF_A_CARD.match(text, match.end()):
        name, match = name + more[0], more
    return _unquote(name) if name[0] in "'\"" else name, match


def _check_preflight(command: str | None, gpu: str | None, words: list[str]) -> None:
    if command != "preflight" and gpu is not None:
        raise MemGuardError("--gpu is for %%memguard preflight. For a map, give --gpu-memory-limit.")
    options = (word.partition("=")[0] for word in words if word.startswith("--"))
    if command == "preflight" and (others := [name for name in options if not name.endswith("memory-limit")]):
        raise MemGuardError(f"{others[0]} is for a map. A preflight takes --gpu and the two memory limits.")


def with_units_joined(arguments: list[str]) -> list[str]:
    """Joins again the two words that a shell has made of "2 GB"."""
    joined, rest = [], list(arguments)
    while rest and rest[0].startswith("--") and rest[0] != "--":
        joined.append(word := rest.pop(0))
        if _TAKES_VALUE.get(word) and rest:
            joined.append(rest.pop(0))
        if "memory-limit" in word and rest and _UNIT.fullmatch(f" {rest[0]}"):
            joined[-1] += rest.pop(0)
    return joined + rest


def line_of(given: argparse.Namespace, command: str, statement: str, words: Sequence[str] = ()) -> MagicLine:
    options = read_options(
        given.memory_limit,
        given.gpu_memory_limit,
        given.output,
        given.on_error,
        given.engine,
        not given.no_probe,
        given.row_timeout,
    )
    return MagicLine(command, options, given.batch_size, statement, tuple(words))


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f" Did you mean {close[0]}?" if close else " See %memguard? for the usage."


def _unquote(word: str) -> str:
    lexer = shlex.shlex(word, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    lexer.escape = ""  # a backslash belongs to a Windows path
    return "".join(lexer)
