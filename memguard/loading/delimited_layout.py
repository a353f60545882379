"""Work out a delimited file's layout from its first lines: delimiter, title, header and columns."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from memguard.loading.media import MEDIA_PATH, Ids, Row, kind_of
from memguard.loading.reading import QUOTED_CELL, LoadOptions, Reading
from memguard.loading.text_file import TextFile

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 300  # enough for the rows to outvote a title and a few odd lines
_SAMPLE_CHARACTERS = 2_000_000  # bounds the sample's memory where lines are long
_MOST_TITLE_LINES = 20  # a longer run of odd lines is likelier data
_MOST_MANIFEST_TITLE_LINES = 2  # a .txt file whose paths start later is likelier prose
_MANIFEST_SHARE = 0.8  # of lines that start with a path: a few may be damaged
_ENOUGH_ROWS = 20  # to judge a layout by, so that lines after a bad quote are split only up to here
_PROSE_SHARE = 0.7  # of commas with a space after them: those in numbers have none
_PROSE_NAME = re.compile(r"(.*[_ ])?(text|transcript|transcription|sentence|caption)s?", re.IGNORECASE)
_NAME = re.compile(r"\w[\w .\-/()]{0,39}(?<!\.)")
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_SENTENCE = re.compile(r".{80}|\w+ \w+.*[.!]$|\w+( \S+){7}.*(?<![?:)])$")
_PATH_THEN_DELIMITER = re.compile(rf'{MEDIA_PATH}"? *([{_DELIMITERS}])', re.IGNORECASE)
_STARTS_WITH_PATH = re.compile(rf"[^{_DELIMITERS}]+{_PATH_THEN_DELIMITER.pattern}", re.IGNORECASE)
_IN_QUOTES = re.compile(r'"[^"]*("|$)')
_STOPS = tuple(".!\u3002\uff01\uff1f")


@dataclass(frozen=True)
class Layout:
    """A layout says where a delimited file's rows start, and how each divides into named cells."""

    delimiter: str
    skip: int  # lines before the first row of data
    names: list[str]
    header: list[str] | None
    media: int | None  # the column that holds paths
    open_ended: bool  # the last column is prose, and takes the rest of its line
    padding: int = 0  # empty cells at the end of every line
    spaced: bool = False  # a space follows each delimiter
    by_id: bool = False  # the paths have no endings
    aligned: bool = False  # spaces come before each delimiter, as in `name | age`


def is_prose(name: str) -> bool:
    return bool(_PROSE_NAME.fullmatch(name.strip()))


def is_manifest(file: TextFile) -> bool:
    """Tell whether nearly every line, after any title, starts with a media file's path."""
    starts = [bool(_STARTS_WITH_PATH.match(line)) for _, line in _sample(file, 0) if line.strip()]
    title = starts.index(True) if any(starts[: _MOST_MANIFEST_TITLE_LINES + 1]) else 0
    return sum(starts) > _MANIFEST_SHARE * (len(starts) - title)


def find_layout(file: TextFile, reading: Reading) -> Layout:
    options = reading.options
    sample, delimiter = _sample(file, options.skip_lines or 0), options.delimiter
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?', sample[0][1])):  # Excel's own
        sample, delimiter = sample[1:], delimiter or hint[1]
    ids = Ids(file, reading)
    delimiter = delimiter or _find_delimiter(file, sample, ids)
    rows, padding = _without_padding(_split(sample, delimiter, options.quotes))
    if not rows:
        return Layout(delimiter, sample[-1][0] if sample else 0, list(options.names or ()), None, None, False)
    media, written = _media_column(rows), dict(rows)
    id_column = ids.column(rows, delimiter) if media is None else None
    if id_column is not None:
        media, rows = id_column, ids.as_paths(rows, id_column)
    if options.skip_lines is None:
        rows = _without_title(file, rows, delimiter, media, options)
    header, skip = None, rows[0][0] - 1
    spaced, aligned = _is_spaced_throughout(rows), _is_aligned(rows, delimiter)
    if _has_header(file, rows, media, options):
        header, rows = written[rows[0][0]], rows[1:]
        if spaced:  # a name's quotation marks enclose it only once the space before them is dropped
            from_the_header = [(number, line) for number, line in sample if number > skip]
            _, header = _split(from_the_header, delimiter, options.quotes, spaced=True)[0]
            header = [name.lstrip(" ") for name in header[: len(header) - padding]]
        skip += 1 + sum(cell.count("\n") for cell in header)
    if id_column is not None and header is None and options.names is None:
        names = ids.names(rows, id_column, _width(rows))
    else:
        names = _names(file, header, rows, media, reading, skip)
    if header is not None and not spaced:
        lines = dict(sample)
        spaced = _has_spaced_rows([lines[number] for number, _ in rows], delimiter, len(names))
    prose = [is_prose(name) for name in names]
    open_ended = (prose[-1] and sum(prose) == 1) or (media == 0 and len(names) == 2 and "label" not in names)
    by_id = id_column is not None
    return Layout(delimiter, skip, names, header, media, open_ended, padding, spaced, by_id, aligned)


def _sample(file: TextFile, skip: int) -> list[tuple[int, str]]:
    sample, size = [], 0
    for number, line in itertools.islice(file.lines(skip), _SAMPLE_LINES):
        sample.append((number, line))
        if (size := size + len(line)) > _SAMPLE_CHARACTERS:
            break
    return sample


def _split(
    sample: list[tuple[int, str]], delimiter: str, quotes: bool | None = None, spaced: bool = False
) -> list[Row]:
    """Split the sample into rows, and leave out those that hold nothing."""
    if quotes is False:
        return [(number, cells) for number, line in sample if _filled(cells := line.split(delimiter))]
    rows: list[Row] = []
    lines, start = (line + "\n" for _, line in sample), 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            rows.append((sample[start][0], cells))
            start = reader.line_num
    except csv.Error:  # bad quotes, or a sample that ends inside a cell
        rest = sample[start : start + max(_ENOUGH_ROWS - len(rows), 0)]
        rows += [(number, line.split(delimiter)) for number, line in rest]
    return [(number, cells) for number, cells in rows if _filled(cells)]


def _without_padding(rows: list[Row]) -> tuple[list[Row], int]:
    padding = 0
    while rows and all(not cells[-1].strip() for _, cells in rows):
        rows, padding = [(number, cells[:-1]) for number, cells in rows], padding + 1
    return rows, padding


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width], width), default=1)


def _is_spaced_throughout(rows: list[Row]) -> bool:
    """Tell whether a space follows the first delimiter of every line, the header included."""
    starts = [cells[1][:1] if len(cells) > 1 else None for _, cells in rows]
    return starts[0] == " " and set(starts) <= {"", " "}


def _is_aligned(rows: list[Row], delimiter: str) -> bool:
    """Tell whether a space comes before the first delimiter of every line, the header included."""
    return delimiter != "\t" and all(len(cells) > 1 and cells[0].endswith(" ") for _, cells in rows)


def _has_spaced_rows(lines: list[str], delimiter: str, width: int) -> bool:
    """Tell whether a space follows the rows' delimiters.

    Under a header with no spaces, it takes one after each delimiter of each row. Nobody types one after a tab.
    """
    rows = (_IN_QUOTES.sub("x", line).split(delimiter) for line in lines)
    return delimiter != "\t" and {cell[:1] for cells in rows for cell in cells[1:width]} - {""} == {" "}


def _find_delimiter(file: TextFile, sample: list[tuple[int, str]], ids: Ids) -> str:
    usual = "\t" if {".tsv", ".tab"} & set(map(str.lower, file.path.suffixes)) else ","
    lines = [line for _, line in sample if line.strip(_DELIMITERS + " ")]
    after_paths = Counter(found[1] for line in lines if (found := _PATH_THEN_DELIMITER.search(line)))
    if after_paths and after_paths.most_common(1)[0][1] >= len(lines) / 2:
        return str(after_paths.most_common(1)[0][0])
    if after_ids := ids.delimiter(lines, _DELIMITERS):
        return after_ids
    scores = {}
    for delimiter in _DELIMITERS:
        rows = _split(sample, delimiter)
        if rows and len(rows[0][1]) > 1 and _names_prose_last(rows[0][1]):
            return delimiter
        if (width := _width(rows)) > 1:
            scores[delimiter] = (sum(len(cells) == width for _, cells in rows) / len(rows), width)
    if not scores or is_prose(lines[0].strip('"')):
        return usual
    best = max(scores, key=lambda delimiter: (scores[delimiter], delimiter == usual))
    rivals = [other for other in scores if other != best and scores[other][0] == scores[best][0] == 1]
    if rivals and best != usual and usual in rivals:
        raise file.error(
            sample[0][0], f"both {best!r} and {usual!r} divide every line evenly. Name the delimiter=."
        )
    return best


def _media_column(rows: list[Row]) -> int | None:
    counts = Counter(index for _, cells in rows for index, cell in enumerate(cells) if kind_of(cell))
    index, count = counts.most_common(1)[0] if counts else (None, 0)
    first = next((at for at, (_, cells) in enumerate(rows) if any(map(kind_of, cells))), 0)
    return index if count > (len(rows) - first) / 2 and first <= _MOST_TITLE_LINES else None


def _without_title(
    file: TextFile, rows: list[Row], delimiter: str, media: int | None, options: LoadOptions
) -> list[Row]:
    count = _title_rows(rows) if media is None else _title_rows_above_media(rows, media, options)
    if not count:
        return rows
    number, title = rows[0][0], delimiter.join(rows[0][1])
    if count == 1 and rows[1][0] == number + 1 and re.fullmatch("[a-z_]+", title):
        raise file.error(
            number,
            f"it may be a title, or the header of one column. Use skip_lines={number}; "
            'and, if each line below it is one value, format="text".',
        )
    file.note(
        f"lines before line {rows[count][0]} were taken for a title ({title[:QUOTED_CELL]!r}). "
        "If they are data, use skip_lines=0."
    )
    return rows[count:]


def _title_rows_above_media(rows: list[Row], media: int, options: LoadOptions) -> int:
    """Count the rows above the first path, less a header."""
    first = next(at for at, (_, cells) in enumerate(rows) if any(map(kind_of, cells)))
    above = rows[first - 1][1] if first else []
    has_header = options.header
    if has_header is None:
        has_header = len(above) > media and _looks_like_names(above, rows[first][1])
    return max(first - 1, 0) if has_header else first


def _title_rows(rows: list[Row]) -> int:
    """Count the first rows that are too narrow for the table, or are set apart from it."""
    width = _width(rows[1:])
    for at, (_, cells) in enumerate(rows[:_MOST_TITLE_LINES]):
        lone = _filled(cells) == 1 and bool(cells[0].strip())
        comment = cells[0].startswith("#") and len(cells) != width
        set_apart = _filled(cells) < width and _has_a_gap_then_a_header(rows[at : at + 3])
        if (
            width == 1
            or _names_prose_last(cells)
            or not (lone or comment or set_apart or len(cells) < width - 1)
        ):
            return at
    return 0


def _has_a_gap_then_a_header(rows: list[Row]) -> bool:
    if len(rows) < 3:
        return False
    (first, _), (second, cells), (third, _) = rows
    return second > first + 1 and third == second + 1 and not any(map(_NUMBER.fullmatch, cells))


def _names_prose_last(cells: list[str]) -> bool:
    """Tell a header such as `id,text`, whose rows may hold any number of unquoted delimiters."""
    return all(map(_NAME.fullmatch, cells)) and is_prose(cells[-1])


def _looks_like_names(cells: list[str], row: list[str]) -> bool:
    given = [cell.strip() for cell in cells if cell.strip()]
    return len(given) >= min(len(row), 2) and not any(
        _SENTENCE.search(cell) or _NUMBER.fullmatch(cell) for cell in given
    )


def _has_header(file: TextFile, rows: list[Row], media: int | None, options: LoadOptions) -> bool:
    """Decide, or refuse to. A first line of single words is taken for a header with no warning."""
    number, cells = rows[0]
    if options.header is not None:
        return options.header
    given = [cell.strip() for cell in cells]
    if media is not None:
        if any(map(kind_of, cells)):
            return False
        _note_odd_header(file, rows)
        return True
    below = [cell.strip() for _, row in rows[1:2] for cell in row]
    if "" in given[1:] and below and all(map(_NAME.fullmatch, below)) and _looks_like_names(below, below):
        raise file.error(
            number,
            f"it, or the line below, may be the header. Use header=True, with skip_lines={rows[1][0] - 1} for the second.",
        )
    if options.names is not None and given == list(options.names):
        return True
    like_data = _cells_like_data(rows)
    if like_data and options.names is None:
        raise file.error(
            number,
            f"{like_data[0][:QUOTED_CELL]!r} may be data or a column's name. Use header=False or header=True.",
        )
    if not like_data and options.names is not None:
        raise file.error(
            number, "it may be a header or data. With names=, also give header=True or header=False."
        )
    if not like_data:
        _note_odd_header(file, rows)
    return not like_data


def _cells_like_data(rows: list[Row]) -> list[str]:
    """List the first row's cells that are numbers or sentences, or that resemble the cells below them."""
    first, *below = (cells for _, cells in rows)
    given = [cell.strip() for cell in first]
    values = [cell for cell in given if _NUMBER.fullmatch(cell) or _SENTENCE.search(cell)]
    repeated = [
        cell for row in below if row != first for cell, other in zip(given, row) if cell and cell == other
    ]
    with_stops = [
        cell
        for at, cell in enumerate(given)
        if cell.endswith(_STOPS) and any(row[at].endswith(_STOPS) for row in below if len(row) > at)
    ]
    return values + repeated + with_stops


def _note_odd_header(file: TextFile, rows: list[Row]) -> None:
    """Warn of several words where a name is usual, with no column of numbers below to show that it is one."""
    (number, cells), below = rows[0], [cell for _, row in rows[1:2] for cell in row]
    odd = [cell for cell in cells if not re.fullmatch(r"[\w.\-]*", cell.strip(), re.ASCII)]
    if odd and not any(map(_NUMBER.fullmatch, below)):
        file.note(
            f"line {number} ({odd[0][:QUOTED_CELL]!r}) was taken for the header. If it is data, use header=False."
        )


def _names(
    file: TextFile, header: list[str] | None, rows: list[Row], media: int | None, reading: Reading, line: int
) -> list[str]:
    if header is not None:
        names = reading.named([name.strip() or f"column_{index}" for index, name in enumerate(header)])
        if len(set(names)) < len(names):
            twice = Counter(names).most_common(1)[0][0]
            raise file.error(line, f"two columns are named {twice!r}. Give names= and header=True.")
        return names
    if reading.options.names is not None:
        return list(reading.options.names)
    width = _width(rows)
    if media is None:
        return ["text"] if width == 1 else [f"column_{index}" for index in range(width)]
    kind = next(kind for _, cells in rows for cell in cells if (kind := kind_of(cell)))
    if width == 1:
        return [kind]
    # A comma in a sentence has a space after it, and some sentences have none.
    pieces = [cell.lstrip('"')[:1] in ("", " ") for _, cells in rows for cell in cells[2:]]
    spaced_columns = all(len(cells) == width and cells[1][:1] == " " for _, cells in rows)
    if media == 0 and (width == 2 or (sum(pieces) > _PROSE_SHARE * len(pieces) and not spaced_columns)):
        return [kind, "text"]
    raise file.error(
        line + 1,
        f'its {width} cells have no header. Give names=, with a name for each; or names=["{kind}", "text"] if '
        "all that follows the path is its text.",
    )
