"""What the tests of memguard.load share."""

import wave

import pytest

import memguard


def delimited(rows, mark=","):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if set(text) & {mark, '"', "\n"} else text

    return "".join(mark.join(map(cell, row)) + "\n" for row in rows)


@pytest.fixture
def load(tmp_path):
    def load(name, content, **arguments):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return memguard.load(tmp_path / name, **arguments)

    return load


def stored(dataset):
    assert dataset.cache_files
    return dataset.data.table.to_pydict()


@pytest.fixture
def clips(tmp_path):
    paths = [tmp_path / "wavs" / f"{name}.wav" for name in "abc"]
    paths[0].parent.mkdir()
    for path in paths:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(1600))
    return [{"bytes": None, "path": str(path)} for path in paths]
