"""Whether a transcript's quotation marks are its own. It may open with one, close with one, or both."""

from __future__ import annotations

import re

from memguard.loading.layout import Layout
from memguard.loading.lines import TextFile

_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')  # a cell as a CSV writer would quote it


def has_literal_quotes(file: TextFile, layout: Layout) -> bool:
    """Only for a table of media with tabs or bars, where every line is a whole row."""
    if layout.media is None or layout.delimiter not in "\t|":
        return False
    width = len(layout.names)
    stray = doubled = wrapped = 0  # the first line with each use of the mark
    # As (column, whether the cell has a comma), since Excel quotes a comma whatever the delimiter.
    with_quotes, without = set[tuple[int, bool]](), set[tuple[int, bool]]()
    for number, line in file.lines(layout.skip):
        cells = [cell.strip() for cell in line.split(layout.delimiter)]
        if not any(cells):
            continue
        if not width <= len(cells) <= width + layout.padding or '"' in "".join(cells[layout.media :][:1]):
            return False
        for at, cell in enumerate(cells):
            if cell in ("", '""'):
                continue
            if '"' not in cell:
                without.add((at, "," in cell))
            elif not _QUOTED.fullmatch(cell):
                stray = stray or number
            elif '"' in cell[1:-1]:
                doubled = doubled or number
            else:
                wrapped = wrapped or number
                with_quotes.add((at, "," in cell))
    if stray:
        literal, doubtful = True, doubled
    elif doubled or not wrapped:
        return False
    else:
        is_corpus = layout.by_id or "client_id" in layout.names  # LJSpeech and Common Voice quote nothing
        uneven = any((at, True) in without or (at, comma) in without for at, comma in with_quotes)
        literal, doubtful = is_corpus or uneven, wrapped
    if doubtful:
        file.note(
            f"quotation marks, as on line {doubtful:,}, were {'kept' if literal else 'removed'}. "
            "Use quotes=False if they are part of the text, or quotes=True if they enclose cells."
        )
    return literal
