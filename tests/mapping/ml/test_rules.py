"""For each rule: a call that has the problem, its fix pasted, and a near miss."""

import os
from dataclasses import dataclass, replace

import pytest
import soundfile
import torch
import transformers

from memguard.core import clock
from memguard.core.machine.disk import Disk
from memguard.mapping import planning
from memguard.mapping.profile import session
from memguard.mapping.rules import _reference, all_rules
from tests.mapping.ml.notebook import Notebook, finding, rules

OLD_TRANSFORMERS = transformers.__version__.startswith("4.")


@dataclass(frozen=True)
class Case:
    rule: str
    setup: str
    cell: str
    words: str  # evidence that the message must give
    near_miss: tuple[str, str]  # a replacement in the cell that makes it right
    room: int = 1000
    has_code: bool = True
    budget: float = 0.5  # seconds of probes
    row_seconds: float = 0.05  # on the fake clock; slow rows keep the probes small


QUICK = 0.0005  # seconds a row, where the probes must grow until memory shows
TEXTS = "data = saved(Dataset.from_dict({'text': synthetic.texts(synthetic.heavy_tail(%d, 20, 0.6, 200))}), folder)"
CLIPS = "data = Dataset.from_dict({'path': synthetic.audio_files(folder, %s)})"
IMAGES = "data = Dataset.from_dict({'image': synthetic.image_files(folder, [%s]) * %d}).cast_column('image', Image())"
HUNGRY = "def f(batch):\n    return {'v': np.ones((len(batch['n']), 250_000)).sum(axis=1)}\n"
WIDE = "def f(row):\n    return {'v': np.ones(250_000, np.float32)}\n"


def whisper_cell(audio):
    return (
        "def f(row):\n    audio = soundfile.read(row['path'], dtype='float32')[0]\n"
        f"    audio = {audio}\n    out = whisper(audio, sampling_rate=16000)\n"
        "    return {'features': out.input_features[0]}\ndata.map(f)"
    )


def tokenizing(arguments, mapping="batched=True"):
    return f"def f(batch):\n    return bert(batch['text']{arguments})\ndata.map(f, {mapping})"


HAND_PADDED = """def f(batch):
    clips = [soundfile.read(path, dtype='float32')[0] for path in batch['path']]
    padded = [np.pad(clip, (0, max(map(len, clips)) - len(clip))) for clip in clips]
    return speech(padded, sampling_rate=16000, padding=True, return_attention_mask=True)
data.map(f, batched=True)"""
RAGGED = CLIPS % "np.linspace(0.5, 3, 12)"
GRADIENTS = "model = torch.nn.Linear(8, 8)\ndata = numbers(50)"

CASES = [
    Case("whole-dataset-batch", "data = numbers(3000)", HUNGRY + "data.map(f, batched=True, batch_size=None)", "all 3,000 rows", ("250_000", "25"), row_seconds=QUICK),
    Case("output-in-memory", "data = numbers(2000)", WIDE + "data.map(f, writer_batch_size=10)", "no file behind it", ("data.map", "saved(data, folder).map"), row_seconds=QUICK),
    Case("writer-buffer", "data = saved(numbers(2000), folder)", WIDE + "data.map(f)", "1,000 rows of 1.0 MB", ("map(f)", "map(f, writer_batch_size=20)"), row_seconds=QUICK),
    Case("too-many-workers", "data = saved(numbers(3000), folder)", HUNGRY + "data.map(f, batched=True, batch_size=150, num_proc=8)", "8 processes", ("=8", "=2"), row_seconds=QUICK),
    Case("memory-leak", "data = numbers(3000)\nhistory = []", "data.map(lambda row: history.append(np.ones(50_000)))", "in history", ("50_000", "5"), has_code=False, row_seconds=QUICK),
    Case(
        "outlier-row",
        "data = Dataset.from_dict({'text': ['x' * (50_000 if n == 1234 else 50 + n % 9) for n in range(3000)]})",
        "data.map(lambda row: {'v': np.ones(len(row['text']) * 1000).sum()})",
        "row 1,234: its 'text'",
        ("row['text']", "row['text'][:100]"),
        row_seconds=QUICK,
    ),
    Case(
        "python-list-blowup",
        "data = saved(Dataset.from_dict({'x': list(np.ones((600, 20_000), np.float32))}), folder)",
        "data.map(lambda batch: {'first': [row[0] for row in batch['x']]}, batched=True)",
        "'x', which arrives as Python lists",
        ("batched=True", "batched=True, batch_size=20"),
        row_seconds=QUICK,
    ),
    Case("python-list-blowup", "data = numbers(2000)", "data.map(lambda row: {'v': np.ones(20_000).tolist()})", "'v', which is returned", (".tolist()", ""), row_seconds=QUICK),
    Case(
        "arrow-overflow",
        "data = saved(numbers(2000), folder)",
        "data.map(lambda batch: {'blob': [b'x' * 3_000_000] * len(batch['n'])}, batched=True)",
        "2,147,483,647",
        ("3_000_000", "1_500_000"),
        room=50_000,
        row_seconds=QUICK,
    ),
    Case("padding-waste", TEXTS % 30_000 + "\ndata = data.select(list(range(30_000)) * 3).flatten_indices()", tokenizing(", padding='max_length', max_length=512, truncation=True"), "(1000, 512)", ("512", "24"), row_seconds=QUICK),
    Case(
        "padding-waste",
        TEXTS % 6000 + "\nmodel = torch.nn.Sequential(torch.nn.Embedding(31_000, 64), torch.nn.Linear(64, 1024))",
        "@torch.no_grad()\ndef f(batch):\n    ids = bert(batch['text'], padding=True, return_tensors='pt').input_ids\n"
        "    clock.spend(1e-4 * ids.numel())\n    return {'v': (model(ids).sin() * (ids > 0)[..., None]).sum((1, 2))}\ndata.map(f, batched=True, batch_size=200)",
        "what the model computes is filler",
        ("batch_size=200", "batch_size=1"),
        budget=1.0,
        row_seconds=0,
    ),
    Case("mask-covers-padding", RAGGED + "\nspeech = transformers.SpeechT5FeatureExtractor()", HAND_PADDED, "all ones", ("speech(padded", "speech(clips")),
    Case(
        "batch-dependent",
        RAGGED + "\nspeech = transformers.Wav2Vec2FeatureExtractor()",
        HAND_PADDED,
        "padded by hand",
        ("speech(padded", "speech(clips"),
    ),
    Case(
        "batch-dependent",
        "data = numbers(50)",
        "data.map(lambda batch: {'v': np.array(batch['n']) - np.mean(batch['n'])}, batched=True)",
        "different values in 'v'",
        ("np.mean(batch['n'])", "24.5"),
        has_code=False,
    ),
    Case(
        "shape-blowup",
        CLIPS % "[2.77] * 5" + "\ngood = whisper\nwhisper = transformers.WhisperFeatureExtractor(feature_size=1)",
        whisper_cell("audio"),
        "435,681 is one channel, padded by the same 435,680 samples",
        ("whisper(", "good("),
    ),
    Case(
        "shape-blowup",
        "data = Dataset.from_dict({'x': [np.ones(400_000, np.float32)]}).with_format('numpy')",
        "data.map(lambda row: {'v': (row['x'][:, None] * row['x']).sum()})",
        "400,000 is the length of that row's 'x'",
        ("[:, None]", ""),
        has_code=False,
    ),
    Case("channels-as-batch", RAGGED, whisper_cell("np.stack([audio, audio], axis=1)"), "8,000 clips of 2 samples", ("axis=1)", "axis=1).mean(1)"), room=400),
    Case("channels-as-batch", RAGGED, whisper_cell("np.stack([audio, audio])"), "keeps one channel", ("audio, audio", "audio")),
    Case("unbounded-max-length", TEXTS % 50 + "\nbert.model_max_length = int(1e30)", tokenizing(", truncation=True"), "no model_max_length", ("truncation=True", "truncation=False")),
    Case(
        "sampling-rate",
        RAGGED + "\nfor path in data['path']: soundfile.write(path, soundfile.read(path)[0], 8000)",
        whisper_cell("audio"),
        "expects 16,000 Hz and gets audio at 8,000 Hz",
        ("audio = audio", "audio = np.repeat(audio, 2)"),
    ),
    Case(
        "sampling-rate",
        RAGGED + "\ndata = data.cast_column('path', Audio(sampling_rate=22050))",
        "data.map(lambda row: whisper(row['path']['array'], sampling_rate=row['path']['sampling_rate']))",
        "22,050 Hz",
        ("data.map", "data.cast_column('path', Audio(sampling_rate=16000)).map"),
    ),
    Case("audio-truncated", CLIPS % "[1] * 7 + [34] + [1] * 9", whisper_cell("audio"), "for row 7, gets a clip of 34.0 s", ("audio = audio", "audio = audio[:480_000]"), has_code=False),
    Case("audio-values", RAGGED, whisper_cell("np.append(audio, np.nan)"), "NaN", ("np.nan", "0")),
    Case("audio-values", RAGGED, whisper_cell("(audio * 32767).astype(np.int16)"), "is int16", ("(audio * 32767).astype(np.int16)", "audio * 4")),
    Case("unbatched-tokenizer", TEXTS % 5000, tokenizing("", "batched=False"), "5,000 separate calls", ("batched=False", "batched=True"), row_seconds=0),
    Case(
        "needless-decoding",
        "data = numbers(4000, image=synthetic.image_files(folder, [(90, 90)]) * 4000).cast_column('image', Image())",
        "data.filter(lambda row: row['n'] % 2, batch_size=20)",
        "40 s goes to decoding 'image'",
        ("row['n'] % 2", "row['n'] % row['image'].width"),
        row_seconds=0,
    ),
    Case(
        "scattered-reads",
        "data = saved(numbers(20_000), folder).shuffle(seed=0)",
        "data.map(lambda batch: {'v': batch['n']}, batched=True)",
        "20,000 rows one by one",
        ("data.map", "data.select(range(500)).map"),
        row_seconds=0,
    ),
    Case(
        "unstable-fingerprint",
        "import threading\nlock = threading.local()\ndata = saved(numbers(3000), folder)\nother = 1",
        "data.map(lambda row: {'v': clock.spend(5) or bool(lock)})",
        "lock cannot be pickled",
        ("bool(lock)", "bool(other)"),
        row_seconds=0,
    ),
    Case("gradients-enabled", GRADIENTS, "def f(row):\n    out = model(torch.ones(8))\n    return {'v': out.detach()}\ndata.map(f)", "line 2 (f)", ("    return", "    torch.autograd.grad(out.sum(), model.bias)\n    return")),
    Case("removed-argument", TEXTS % 50, tokenizing(", max_length=64, truncation=True, pad_to_max_length=True"), "is ignored", ("pad_to_max_length=True", "padding='max_length'")),
    Case("large-batch", "data = numbers(3000)", HUNGRY + "data.map(f, batched=True)", "a batch of 1,000 rows, most of it on line 2", ("250_000", "25"), row_seconds=QUICK),
    Case("row-count-changed", "data = numbers(50)", "data.map(lambda batch: {'v': batch['n'] * 2}, batched=True)", "while 'n' kept", (" * 2", "")),
    Case("rows-lost", "data = numbers(50)", "data.map(lambda batch: {}, batched=True, remove_columns='n')", "no rows at all", ("{}", "{'v': batch['n']}"), has_code=False),
    Case("floats-cast-back", "data = numbers(50)", "data.map(lambda row: {'n': float(row['n'])})", "floats in 'n'", ("{'n'", "{'v'")),
    Case("floats-cast-back", "data = numbers(50)", "data.map(lambda batch: {'n': np.array(batch['n'], float).tolist()}, batched=True)", "floats in 'n'", (", float)", ", int)")),
    Case(
        "image-lost",
        IMAGES % ((40, 40), 8),
        "data.map(lambda row: {'chat': [{'type': 'text', 'text': 'Describe.'}, {'type': 'image', 'image': row['image']}]})",
        "inside 'chat'",
        ("{'type': 'text', 'text': 'Describe.'}, ", ""),
    ),
    Case(
        "images-encoded-again",
        IMAGES % ((300, 300), 3000),
        "data.map(lambda row: {'image': row['image'].convert('RGBA')}, writer_batch_size=20)",
        "encoding 'image' again, as PNG",
        ("'image': row['image'].convert('RGBA')", "'width': row['image'].convert('RGBA').width"),
        row_seconds=0.02,
    ),
    Case(
        "tokenized-then-cut",
        "data = Dataset.from_dict({'text': ['light on the river ' * 400] * 9}).select(list(range(9)) * 1000)",
        tokenizing(", truncation=True, max_length=16", "batched=True, batch_size=1"),
        "truncated to 16 tokens",
        ("max_length=16", "max_length=512"),
        row_seconds=0,
    ),
    Case(
        "slow-lists",
        "data = Dataset.from_dict({'x': [np.ones(100_000, np.float32)]}).select([0] * 5000)",
        "data.map(lambda row: {'v': len(row['x'])}, remove_columns='x')",
        "100,000 numbers a row",
        ("data.map", "data.with_format('numpy').map"),
        row_seconds=QUICK,
    ),
]  # fmt: skip


@pytest.fixture
def notebook(tmp_path, monkeypatch, bert, fake):
    monkeypatch.setattr(bert, "model_max_length", bert.model_max_length)  # one case changes it
    return Notebook(
        folder=tmp_path / "data",
        bert=bert,
        whisper=transformers.WhisperFeatureExtractor(),
        clock=clock,
        **{module.__name__: module for module in (soundfile, torch, transformers)},
    )


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rule)
def test_a_rule_fires_stays_quiet_on_a_near_miss_and_its_fix_works(notebook, case, fake, monkeypatch):
    monkeypatch.setattr(session, "LONGEST_BUDGET", case.budget)
    notebook.room, fake.row_seconds = case.room, case.row_seconds
    notebook.run(case.setup)
    assert case.near_miss[0] in case.cell
    assert case.rule not in rules(notebook.diagnose(case.cell.replace(*case.near_miss)))
    report = notebook.profile(case.cell)
    found = finding(report, case.rule)
    assert case.words in found.message

    assert case.has_code == any(not line.startswith("#") for line in found.fix.splitlines()), found.fix
    assert found.proven == (case.has_code and case.rule != "scattered-reads"), found.fix
    if case.has_code:
        fixed = notebook.diagnose(notebook.pasted(report, case.rule))
        assert (fixed is None) == (case.rule == "images-encoded-again")  # whose fix leaves no map
        assert fixed is None or (case.rule not in rules(fixed) and fixed.verdict != "fails")


def test_disk_full(notebook, monkeypatch):
    real = planning.read_machine
    monkeypatch.setattr(
        planning, "read_machine", lambda *given: replace(real(*given), disk=Disk("/small", 10**8, False))
    )
    report = notebook.profile(WIDE + "out = saved(numbers(200), folder).map(f)")
    assert "100 MB is free under /small" in finding(report, "disk-full").message
    assert report.verdict == "too_big"
    notebook.run(report.rewrite)
    assert (notebook.names["out"][199]["n"], sum(notebook.names["out"][199]["v"])) == (199, 250_000)
    assert notebook.names["out"].data.nbytes < 10_000
    assert "disk-full" not in rules(notebook.profile("numbers(50).map(f)"))


def test_decoder_missing(notebook, monkeypatch):
    notebook.run(RAGGED + "\ndata = data.cast_column('path', Audio())")
    cell = "result = data.map(lambda row: {'samples': len(row['path']['array'])})"
    assert rules(notebook.profile(cell)) == []
    monkeypatch.setattr("datasets.config.TORCHCODEC_AVAILABLE", False)
    assert "decoder-missing" not in rules(notebook.profile("data.map(lambda row: row['typo'])"))
    notebook.run(notebook.profile(cell).rewrite)
    assert notebook.names["result"][0]["samples"] == 8000


def test_thread_oversubscription_is_measured(notebook):
    """Two threads on one CPU: they count only against a function that starts them, and is slower for it."""
    cpus, threads = os.sched_getaffinity(0), torch.get_num_threads()
    notebook.run("data, matrix = numbers(2000), torch.ones(300, 300)")
    cell = (
        "data.map(lambda row: {'v': clock.spend(5 * torch.get_num_threads()) or float((matrix + 1).sum())})"
    )
    torch.set_num_threads(2)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        found = finding(notebook.profile(cell), "thread-oversubscription")
        assert "2 of them share 1 CPU, and rows took 2.0 times as long" in found.message
        assert rules(notebook.profile(cell.replace("torch.get_num_threads()", "1"))) == []
        assert rules(notebook.profile("data.map(lambda row: clock.spend(5 * torch.get_num_threads()))")) == []
        assert rules(notebook.profile(found.fix)) == []
    finally:
        os.sched_setaffinity(0, cpus)
        torch.set_num_threads(threads)


def test_a_removed_method_is_named(notebook):
    notebook.run(TEXTS % 20)
    report = notebook.profile("data.map(lambda batch: bert.batch_encode_plus(batch['text']), batched=True)")
    assert rules(report) == ([] if OLD_TRANSFORMERS else ["removed-argument"])


def test_findings_come_most_costly_first(notebook):
    notebook.run(CLIPS % "np.linspace(0.5, 6, 40)" + "\ndata = data.select(list(range(40)) * 100)")
    notebook.run("speech = transformers.SpeechT5FeatureExtractor()")
    found = rules(notebook.diagnose(HAND_PADDED.replace("batched=True", "batched=True, batch_size=None")))
    assert (
        found.index("mask-covers-padding") < found.index("whole-dataset-batch") < found.index("padding-waste")
    )


def test_every_rule_has_a_test_and_its_page_is_current():
    apart = {"disk-full", "decoder-missing", "thread-oversubscription", "cuda-in-fork", "gpu-batch"}
    apart |= {"state-in-processes"}
    assert {case.rule for case in CASES} | apart == set(all_rules())
    assert _reference.PAGE.read_text() == _reference.page()
