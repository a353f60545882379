"""This is the one list of libraries that keep no state which a user reads afterwards.

A function that stays within it, and whose effects on the world the seal can hold back, may be pure.
A name that is missing here costs speed, and never data. Some modules are listed only in part: `uuid.uuid5` is here, and
`uuid.uuid4`, which gives another value each time, is not.
"""

from __future__ import annotations

import builtins
import re
import sys
from types import ModuleType

from memguard.core.process.reasons import Why

# A name stands for all that is below it. Private modules are here for what their objects say of themselves.
_PYTHON = """
    _abc _bisect _blake2 _codecs _collections _csv.reader _csv.Reader _datetime _decimal _functools _hashlib _heapq
    _io _json _md5 _operator _pickle _random _sha1 _sha2 _sha256 _sha3 _sha512 _sre _statistics _string _struct
    _thread.lock _thread.RLock _thread._local _uuid _weakrefset _contextvars.ContextVar _typing _asyncio _bz2 _lzma
    abc argparse.Namespace array ast asyncio base64 binascii bisect builtins bz2 calendar cmath codecs collections
    colorsys contextlib contextvars.ContextVar copy copyreg csv dataclasses datetime dateutil decimal difflib email
    enum errno fnmatch fractions functools genericpath glob gzip hashlib heapq hmac html io ipaddress itertools
    json keyword lzma math mimetypes.guess_type ntpath numbers operator pathlib pickle posixpath pprint pytz random
    re reprlib shlex statistics string struct tarfile textwrap time tokenize traceback types typing
    typing_extensions unicodedata urllib.parse wave weakref xml zipfile zlib zoneinfo
    logging.getLogger logging.Logger logging.RootLogger logging.debug logging.info logging.warning logging.error
    logging.exception logging.critical logging.DEBUG logging.INFO logging.WARNING logging.ERROR
    os.path os.sep os.linesep os.PathLike os.fspath os.fsdecode os.fsencode os.listdir os.scandir os.stat os.walk
    os.access os.R_OK os.getcwd os.getenv os.environ.get os.getpid os.cpu_count os.makedirs os.mkdir
    sys.stdout sys.stderr sys.maxsize sys.float_info sys.platform sys.version_info sys.getsizeof sys.exc_info
    tempfile.NamedTemporaryFile tempfile.TemporaryDirectory tempfile.TemporaryFile
    threading.Lock threading.RLock threading.Semaphore threading.BoundedSemaphore threading.local
    uuid.UUID uuid.uuid3 uuid.uuid5 uuid.NAMESPACE_DNS uuid.NAMESPACE_OID uuid.NAMESPACE_URL
    warnings.warn warnings.catch_warnings gc.collect
"""
_DATA = """
    numpy pandas pyarrow scipy sklearn datasets pydantic pydantic_core einops safetensors xxhash orjson ujson yaml
    ray.experimental.tqdm_ray.safe_print
"""
_MODELS = """
    torch torchvision torchaudio torchcodec transformers tokenizers sentence_transformers peft accelerate timm trl
    bitsandbytes torchao onnxruntime sentencepiece tiktoken fasttext fasttext_pybind jinja2 markupsafe
    huggingface_hub.dataclasses kernels
"""
_TEXT = """
    regex _regex bs4 lxml ftfy unidecode emoji nltk jieba langid rapidfuzz Levenshtein editdistance jiwer sacrebleu
    sacremoses rouge_score datasketch num2words inflect contractions markdown markdownify html2text textstat
"""
_MEDIA = "PIL cv2 skimage imageio tifffile librosa soundfile soxr resampy audioread av"
_LISTED = frozenset(f"{_PYTHON} {_DATA} {_MODELS} {_TEXT} {_MEDIA}".split())

# What those libraries have beside their sums: settings of the whole process, figures and windows.
_LEFT_OUT = frozenset(
    """
    builtins.eval builtins.exec builtins.globals builtins.__import__ builtins.breakpoint builtins.help
    builtins.exit builtins.quit copyreg.pickle codecs.register time.tzset decimal.getcontext
    contextlib.chdir csv.field_size_limit numpy.ctypeslib numpy.memmap numpy.lib.format.open_memmap
    pandas.options pandas.plotting librosa.display sklearn.set_config nltk.download nltk.draw
    jieba.add_word jieba.del_word jieba.load_userdict jieba.suggest_freq
    torch.distributed torch.multiprocessing torch.library torch.profiler torch.utils.tensorboard torch.hub
    torch.compile torch.autograd.profiler transformers.integrations.integration_utils
    cv2.imshow cv2.waitKey cv2.namedWindow cv2.randu cv2.randn cv2.randShuffle cv2.kmeans cv2.grabCut
    """.split()
)
_SETTER = re.compile(r"(set|reset|register|unregister|enable|disable|use)(_|[A-Z]|err|buf|state|context|$)")
# Methods of their objects that draw on pyplot's current figure, or set a logger up.
_METHODS_LEFT_OUT = frozenset("plot hist boxplot imshow setLevel addHandler removeHandler addFilter".split())

_SERVICES = frozenset(
    """
    requests httpx httpx2 urllib3 aiohttp urllib.request urllib.error http.client openai anthropic cohere mistralai
    groq together ollama google.genai google.generativeai huggingface_hub.InferenceClient
    huggingface_hub.inference tenacity backoff
    """.split()
)
_ASKING = frozenset({"builtins.input", "getpass"})

# These write through native code, where Python's audit hook sees nothing. The seal does.
_NATIVE_WRITERS = frozenset(
    """
    torch.save torch.serialization.save torch.jit.save torch.onnx torch.export torch.from_file torchaudio.save
    torchaudio.io torchvision.io.write_video torchcodec.encoders soundfile.write soundfile.SoundFile av.open
    pyarrow.fs pyarrow.OSFile pyarrow.output_stream pyarrow.memory_map pyarrow.create_memory_map
    pyarrow.ipc.new_file pyarrow.ipc.new_stream pyarrow.RecordBatchFileWriter pyarrow.RecordBatchStreamWriter
    cv2.FileStorage imageio.imsave skimage.io.imsave sentencepiece.SentencePieceTrainer lxml.etree.ElementTree
    """.split()
)
_WRITING_METHOD = re.compile(
    r"(im|mim|vol)write\w*|\w*Writer|write_(table|to_dataset|dataset|feather|csv|metadata|file|jpeg|png|video)"
    r"|to_(parquet|feather|hdf|orc|sql|file)|save_(file|model|pretrained|vocabulary|to_disk)"
)
_OS_NAMES = {"posix": "os", "nt": "os"}


def _is_under(name: str, names: frozenset[str]) -> bool:
    words = name.split(".")
    return any(".".join(words[:count]) in names for count in range(1, len(words) + 1))


def doubt_of(name: str) -> Why | None:
    """Returns what speaks against a dotted name, or None if it is listed."""
    if _is_under(name, _ASKING):
        return Why.ASKS
    if _is_under(name, _SERVICES):
        return Why.SERVICE
    is_setter = _SETTER.match(name.rpartition(".")[2]) and name != "builtins.set"
    if is_setter or _is_under(name, _LEFT_OUT) or not _is_under(name, _LISTED):
        return Why.UNLISTED
    return None


def is_method_left_out(name: str) -> bool:
    return name in _METHODS_LEFT_OUT


def is_native_writer(name: str) -> bool:
    """Returns whether a dotted name, or a method's own, writes through native code."""
    return _is_under(name, _NATIVE_WRITERS) or bool(_WRITING_METHOD.fullmatch(name.rpartition(".")[2]))


def name_of(code: object) -> str:
    """Returns the dotted name of a library's function or class."""
    own = str(getattr(code, "__qualname__", None) or getattr(code, "__name__", ""))
    owner = getattr(code, "__self__", None)
    module = getattr(code, "__module__", None)
    if isinstance(owner, ModuleType):
        module = owner.__name__
    elif owner is not None:
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    if not isinstance(module, str):  # OpenCV's functions name no module
        holders = (name for name in sorted(_LISTED) if vars(sys.modules.get(name, builtins)).get(own) is code)
        module = next(holders, "an extension's")
    return f"{_OS_NAMES.get(module, module)}.{own}"
