"""The generated calls of ../test_differential.py on audio, which datasets decodes with torch."""

import pytest

from tests.mapping.test_differential import (
    check_decoding,
    check_filter,
    check_map,
    many_small_writes,  # noqa: F401
)


@pytest.mark.parametrize("seed", range(100, 136, 3))
def test_map(seed, tmp_path):
    check_map(seed, "audio", tmp_path)


@pytest.mark.parametrize("seed", range(100, 104))
def test_filter(seed, tmp_path):
    check_filter(seed, "audio", tmp_path)


@pytest.mark.parametrize("batched", [False, True])
def test_decoded_audio_is_read_as_map_reads_it(batched):
    check_decoding("audio", batched)
