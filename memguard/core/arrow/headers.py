"""Read the decoded size of audio and images from their headers. A silent FLAC is tiny until it is decoded."""

from __future__ import annotations

import os
import pickle
import sys
import warnings
import wave
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
from datasets import Audio, Image, Value

AUDIO_ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aiff", ".m4a", ".sph")
IMAGE_ENDINGS = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_SNIFFED_ROWS = 20  # enough to get past a few null or broken values; each may open a file
_LONGEST_PATH = 4096  # Linux's limit; a longer string is text
_SAMPLE_BYTES = _PIXEL_BYTES = 4.0  # float32; and PIL holds even RGB in four bytes

SizeReader = Callable[[Any], float]


@dataclass(frozen=True)
class AudioHeader:
    """A header is what an audio file says of itself."""

    frames: int
    rate: int
    channels: int


def media_reader(feature: Any, column: pa.ChunkedArray) -> SizeReader | None:
    """Returns how to size one stored value, if the column holds media, their paths or their bytes."""
    if isinstance(feature, Audio):
        return partial(_size, partial(_audio_bytes, feature.sampling_rate))
    if isinstance(feature, Image):
        return partial(_size, _image_bytes)
    if isinstance(feature, Value) and feature.dtype in ("string", "large_string", "binary", "large_binary"):
        # Bytes may be anything, and importing torchcodec only to ask would take seconds and 200 MB.
        uses_torchcodec = "string" in feature.dtype or "torchcodec" in sys.modules
        for scalar in column.slice(0, _SNIFFED_ROWS):
            for endings, reader in (
                (AUDIO_ENDINGS, partial(_audio_bytes, None, uses_torchcodec=uses_torchcodec)),
                (IMAGE_ENDINGS, _image_bytes),
            ):
                if _may_be(scalar, endings):
                    with suppress(Exception):
                        reader(source_of(scalar))
                        return partial(_size, reader)
    return None


def _may_be(scalar: Any, endings: tuple[str, ...]) -> bool:
    if not scalar.is_valid:
        return False
    if "binary" in str(scalar.type):
        return bool(
            scalar.as_buffer()[:1].to_pybytes() != pickle.PROTO
        )  # which begins each of a stream's rows
    return scalar.as_buffer().size < _LONGEST_PATH and scalar.as_py().lower().endswith(endings)


def source_of(scalar: Any) -> Any:
    """Returns a path, or a file over the stored bytes."""
    if pa.types.is_struct(scalar.type):
        scalar = scalar["bytes"] if scalar["bytes"].is_valid else scalar["path"]
    return pa.BufferReader(scalar.as_buffer()) if "binary" in str(scalar.type) else scalar.as_py()


def stored_size(scalar: Any) -> float:
    with suppress(Exception):
        source = source_of(scalar)
        return float(os.stat(source).st_size if isinstance(source, str) else source.size())
    return 0.0


def _size(reader: SizeReader, scalar: Any) -> float:
    try:
        return reader(source_of(scalar))
    except Exception:  # missing, corrupt or remote: the run will say so
        return stored_size(scalar)


def audio_header(source: Any, *, uses_torchcodec: bool = True) -> AudioHeader:
    with suppress(Exception):
        import soundfile

        with soundfile.SoundFile(source) as file:
            return AudioHeader(file.frames, file.samplerate, file.channels)
    if not isinstance(source, str):
        source.seek(0)
    with suppress(Exception), wave.open(source) as clip:
        return AudioHeader(clip.getnframes(), clip.getframerate(), clip.getnchannels())
    if not uses_torchcodec:
        raise ValueError("it is no audio that soundfile or wave reads")
    from torchcodec.decoders import AudioDecoder

    header = AudioDecoder(source if isinstance(source, str) else source.read_at(source.size(), 0)).metadata
    frames = int(header.duration_seconds_from_header * header.sample_rate)
    return AudioHeader(frames, header.sample_rate, header.num_channels)


def _audio_bytes(target_rate: int | None, source: Any, *, uses_torchcodec: bool = True) -> float:
    header = audio_header(source, uses_torchcodec=uses_torchcodec)
    return _SAMPLE_BYTES * header.channels * header.frames * (target_rate or header.rate) / header.rate


def _image_bytes(source: Any) -> float:
    import PIL.Image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the size warning is for those who decode
        with PIL.Image.open(source) as image:
            return _PIXEL_BYTES * image.width * image.height
