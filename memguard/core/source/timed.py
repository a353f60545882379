"""See through IPython's `%time` and `%%time`, which compile the user's code apart from its cell and keep no source.

The cell's own text has that code as a string. Here it is put back in place as code, behind a marker that is valid
Python, and a rewrite turns the marker into the magic again.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress

FILES = ("<timed exec>", "<timed eval>")  # the names under which the code runs
CELL_MARKER = '"%%time"\n'
_LINE_MARKER = re.compile(r'"%time (\d+)"; ')  # with the length of any `x = ` that comes before the magic
_MAGIC = re.compile(r"^([ \t]*)(?=[!%]\S)", re.MULTILINE)  # such as `!ls`, in the body of a `%%time`
_MAGIC_MARKER = "...  #%magic "
_LINE = re.compile(r"^([ \t]*)(.*?=[ \t]*)??get_ipython\(\)\.run_line_magic\('time', (.*)\)$", re.MULTILINE)
_CELL = re.compile(r"^get_ipython\(\)\.run_cell_magic\('time', '', (.*)\)$", re.MULTILINE)


def unwrapped(text: str) -> str:
    """Returns a cell's text with the timed code in place. What is not plain Python stays as it is."""

    def in_place(match: re.Match[str], indent: str, marker: str) -> str:
        with suppress(SyntaxError, ValueError, TypeError):
            code = re.sub(r"\A\s*\n", "", ast.literal_eval(match.groups()[-1]))  # as IPython does
            if marker == CELL_MARKER and not parses(code):
                code = _MAGIC.sub(rf"\1{_MAGIC_MARKER}", code)
            ast.parse(marker + code)
            return indent + marker + code.rstrip("\n")
        return match[0]

    def line_in_place(match: re.Match[str]) -> str:
        target = match[2] or ""
        return in_place(match, match[1], f'"%time {len(target)}"; {target}')

    return _LINE.sub(line_in_place, _CELL.sub(lambda match: in_place(match, "", CELL_MARKER), text))


def parses(code: str) -> bool:
    try:
        ast.parse(code)
    except SyntaxError:
        return False
    return True


def as_typed(text: str) -> str:
    while marker := _LINE_MARKER.search(text):
        code = marker.end() + int(marker[1])
        text = f"{text[: marker.start()]}{text[marker.end() : code]}%time {text[code:]}"
    return text.replace(CELL_MARKER, "%%time\n").replace(_MAGIC_MARKER, "")


def offset(text: str, line: int) -> tuple[int, int] | None:
    """Returns by how many lines and columns the code that is timed on this line of an unwrapped cell has moved."""
    typed = "".join(text.splitlines(keepends=True)[line - 1 : line])
    if typed == CELL_MARKER:
        return line, 0
    if marker := _LINE_MARKER.match(typed, len(typed) - len(typed.lstrip())):
        return line - 1, len(typed[: marker.end() + int(marker[1])].encode())
    return None
