"""Exempt some calls from the cap. They reserve what they never fill, or do harm when they are refused."""

from __future__ import annotations

import functools
import math
import mmap
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType, ModuleType
from typing import Any, Protocol

from memguard.core.guard.reach import ABORTING, GPU_LIBRARIES
from memguard.core.libraries import is_library_file
from memguard.core.patching import after_imports, wrapped

_EXEMPT = (
    # Native libraries set up their threads' buffers as they load.
    ("importlib.machinery", "ExtensionFileLoader", "create_module"),
    ("importlib.machinery", "ExtensionFileLoader", "exec_module"),
    ("ctypes", "CDLL", "__init__"),
    ("threading", "Thread", "start"),
    # A child would keep the cap.
    ("subprocess", "Popen", "_execute_child"),
    ("_posixsubprocess", "", "fork_exec"),
    # A private map of a file counts in full. safetensors and torch.load(mmap=True) both end here.
    ("torch", "UntypedStorage", "from_file"),
    ("torch", "", "from_file"),
    # Rust aborts on a refusal, and other libraries call these for a cell that never names them.
    ("polars", "LazyFrame", "collect"),
    ("transformers.tokenization_utils_fast", "PreTrainedTokenizerFast", "_batch_encode_plus"),
    ("transformers.tokenization_utils_tokenizers", "TokenizersBackend", "_encode_plus"),
    # A codec that is refused takes the image for broken, or leaves it black, or has emptied the old file by then.
    ("PIL.Image", "", "_getdecoder"),
    ("PIL.ImageFile", "", "_save"),
    ("PIL.WebPImagePlugin", "_webp", "WebPAnimDecoder"),
    ("PIL.WebPImagePlugin", "_webp", "WebPEncode"),
    # CUDA reserves large ranges as it starts.
    ("torch.cuda", "", "_lazy_init"),
)
_WATCHED = ABORTING | GPU_LIBRARIES
_EVENTS = frozenset({"exec", "os.system", "os.posix_spawn", "os.exec", "mmap.__new__"})
_PRIVATE = (mmap.ACCESS_COPY, mmap.ACCESS_DEFAULT)
_SMALL_IMAGE = 2 * 10**6  # pixels: the cap's slack covers its codec
_CODEC_BYTES = 16  # for each pixel, at most
_WHOLE_IMAGE_DECODERS = ("jpeg", "jpeg2k", "libtiff")  # the others hold a few lines at a time
_SHORT_TEXT = 10_000  # characters: the cap's slack covers it, and an exemption would cost as much as the call


class Capped(Protocol):
    def uncapped(self) -> AbstractContextManager[None]: ...
    def eased(self) -> AbstractContextManager[None]: ...
    def room(self) -> float: ...
    def exempt_briefly(self) -> None: ...
    def on_library(self, name: str, *, is_called: bool) -> None: ...
    def on_statement(self, code: CodeType) -> None: ...


_guards: list[Capped] = []


@functools.cache
def _hear_events() -> None:
    """Install the audit hook.

    An audit hook covers functions that people import by name and pickle. It idles with no guard.
    """

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if not _guards or event not in _EVENTS:
            return
        if event == "exec":
            if isinstance(args[0], CodeType):
                _guards[-1].on_statement(args[0])
        elif event != "mmap.__new__" or (args[0] != -1 and args[2] in _PRIVATE):
            _guards[-1].exempt_briefly()

    sys.addaudithook(hear)


@contextmanager
def exempting(guard: Capped) -> Iterator[None]:
    """Exempt the known calls from the cap for a while.

    The exemptions hold on every thread, since the cap is the whole process's.
    """

    def on_import(module: str) -> None:
        guard.on_library(module, is_called=_is_imported_by_the_user())

    with ExitStack() as patches:
        _hear_events()
        _guards.append(guard)
        patches.callback(_guards.remove, guard)
        patches.enter_context(wrapped(_EXEMPT, _exempted))
        patches.enter_context(after_imports(_WATCHED.__contains__, on_import))
        yield


def _is_imported_by_the_user() -> bool:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("memguard.", "importlib")):
        frame = frame.f_back
    return not is_library_file(frame.f_code.co_filename)


def _exempted(owner: Any, name: str) -> Any:
    original, own = getattr(owner, name), vars(owner).get(name)
    if isinstance(owner, ModuleType):
        return _ExemptFunction(original, owner.__name__, name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        text = kwargs.get("text")
        if not _guards or (type(text) is str and len(text) < _SHORT_TEXT and not kwargs.get("text_pair")):
            return original(*args, **kwargs)
        if name == "start":
            # The new thread runs before this returns, so it is exempt only if its stack does not fit.
            with _guards[-1].eased():
                try:
                    return original(*args, **kwargs)
                except RuntimeError as error:
                    if "can't start new thread" not in str(error):
                        raise
        with _guards[-1].uncapped():
            return original(*args, **kwargs)

    return staticmethod(wrapper) if own is None or isinstance(own, staticmethod) else wrapper


class _ExemptFunction:
    """This replaces a module's function. A user may keep it past this cell, so it pickles as the original does."""

    def __init__(self, original: Callable[..., Any], module: str, name: str) -> None:
        functools.update_wrapper(self, original, updated=())
        self._original, self._module, self._name = original, module, name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _guards or (self._name == "_save" and _has_room_for_a_codec(args[0].size)):
            return self._original(*args, **kwargs)
        if self._name == "_getdecoder":
            decoder = self._original(*args, **kwargs)
            return _ExemptDecoder(decoder) if args[1] in _WHOLE_IMAGE_DECODERS else decoder
        if self._name == "_lazy_init":
            _guards[-1].on_library(self._module, is_called=True)
            return self._original(*args, **kwargs)
        with _guards[-1].uncapped():
            result = self._original(*args, **kwargs)
        return _ExemptDecoder(result) if self._name == "WebPAnimDecoder" else result

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"{self._module}:{self._name}",)


class _ExemptDecoder:
    """This stands for a decoder of Pillow's. The image's own pixels are asked for apart, and so under the cap."""

    def __init__(self, decoder: Any) -> None:
        self._decoder, self._has_room = decoder, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._decoder, name)

    def setimage(self, image: Any, *args: Any) -> Any:
        self._has_room = _has_room_for_a_codec(image.size)
        return self._decoder.setimage(image, *args)

    def decode(self, data: Any) -> Any:
        with self._exemption():
            return self._decoder.decode(data)

    def get_next(self) -> Any:
        """Return a frame of a WebP. Pillow 11 crashes if that is refused."""
        facts = self._decoder.get_info()
        self._has_room = _has_room_for_a_codec(facts[0] if type(facts[0]) is tuple else facts[:2])
        with self._exemption():
            return self._decoder.get_next()

    def _exemption(self) -> AbstractContextManager[None]:
        return _guards[-1].uncapped() if _guards and not self._has_room else nullcontext()


def _has_room_for_a_codec(size: tuple[int, int]) -> bool:
    """An exemption takes time, and opens the cap to every thread, so a codec gets one only where it could be refused."""
    pixels = math.prod(size)
    return pixels < _SMALL_IMAGE or not _guards or _CODEC_BYTES * pixels < _guards[-1].room()
