"""Faulty cells in many styles. Each `check` holds only for the result that its author meant."""

from dataclasses import dataclass

COMMON = """
import functools, io
import datasets, numpy as np, PIL.Image, soundfile as sf, torch, transformers
from datasets import Dataset, DatasetDict
from benchmarks import data as made
from benchmarks.advice import bert, folder, on_disk, pitch, tone
whisper = transformers.WhisperFeatureExtractor()
def numbers(count): return on_disk(Dataset.from_dict({"n": range(count)}))
def texts(count): return on_disk(Dataset.from_dict({"text": made.texts(made.heavy_tail(count, 20, 0.6, 200))}))
"""


@dataclass(frozen=True)
class Case:
    name: str
    setup: str  # earlier cells, parted by ---
    cell: str
    check: str
    room: int = 400  # MB


WIDEN = "def widen(batch, width=60_000):\n    return {'top': (np.array(batch['n'])[:, None] + np.zeros(width)).max(1)}\n"
IS_TOP = "list(out['top']) == list(out['n']) and len(out) == 1500"
RATES = "[44100, 16000, 8000, 16000, 22050]"
STRUCTS = (
    f"clips = Dataset.from_dict({{'audio': [{{'array': tone(r), 'sampling_rate': r}} for r in {RATES}]}})"
)
FILES = f"""paths = [str(folder / f'{{n}}.wav') for n in range(5)]
for path, rate in zip(paths, {RATES}): sf.write(path, tone(rate), rate)
clips = Dataset.from_dict({{'path': paths}})"""
ONE_PITCH = (
    "{pitch(row['x']) for row in out} == {pitch(whisper(tone(16000), sampling_rate=16000).input_features[0])}"
)
RAGGED = "clips = Dataset.from_dict({'path': made.audio_files(folder, np.linspace(0.3, 2, 40))})"
PADS = """def prepare(batch):
    audio = [sf.read(path, dtype='float32')[0] for path in batch['path']]
    longest = max(map(len, audio))  # of this batch
    padded = [np.pad(clip, (0, longest - len(clip))) for clip in audio]
    return speech(padded, sampling_rate=16000, padding=True, return_attention_mask=True)"""
REAL_LENGTHS = (
    "[sum(mask) for mask in out['attention_mask']] == [sf.info(path).frames for path in clips['path']]"
)
IDS = "list(out['input_ids']) == bert(list(data['text']), truncation=True, max_length={})['input_ids']"
PHOTOS = """buffer = io.BytesIO()
PIL.Image.effect_noise((100, 75), 60).resize((640, 480), 3).convert('RGB').save(buffer, 'JPEG')
photos = Dataset.from_dict({'image': [{'bytes': buffer.getvalue(), 'path': None}] * 500, 'n': range(500)})
photos = on_disk(photos.cast_column('image', datasets.Image()))"""

CASES = [
    Case("one batch", "data = numbers(1500)\n" + WIDEN, "out = data.map(widen, batched=True, batch_size=None)", IS_TOP),
    Case("default batch, lambda", "data = numbers(1500)", "out = data.map(lambda b: {'top': (np.array(b['n'])[:, None] + np.zeros(80_000)).max(1)}, batched=True)", IS_TOP),
    Case("partial and fn_kwargs", "data = numbers(1500)\ndef add(batch, width, extra):\n    return {'top': (np.array(batch['n'])[:, None] + np.full(width, extra)).max(1)}",
         "out = data.map(\n    functools.partial(add, width=80_000),  # wide\n    fn_kwargs={'extra': 0.0},\n    batched=True,\n)", IS_TOP),
    Case("chain", "data = numbers(4000)\n" + WIDEN, "out = (\n    data.shuffle(seed=1)\n    .select(range(1500))\n    .map(widen, batched=True, batch_size=-1)\n    .rename_column('n', 'm')\n)",
         "list(out['top']) == list(out['m']) == data.shuffle(seed=1)['n'][:1500]"),
    Case("one split", "raw = DatasetDict(train=numbers(1500), test=numbers(9))\n" + WIDEN, "raw['train'] = raw['train'].map(widen, batched=True, batch_size=1500)\nout = raw['train']", IS_TOP + " and raw['test'].column_names == ['n']"),
    Case("DatasetDict in memory", "raw = DatasetDict({name: Dataset.from_dict({'n': range(count)}) for name, count in [('a', 900), ('b', 300)]})",
         "out = raw.map(lambda row: {'x': np.full(100_000, row['n'], 'f4')})", "[out[name][7]['x'][5] for name in 'ab'] == [7, 7] and out.num_rows == raw.num_rows"),
    Case("positional arguments", "data = numbers(1500)\n" + WIDEN, "out = data.map(widen, False, False, None, True, None)", IS_TOP),
    Case("spread arguments", "data = numbers(1500)\nsettings = dict(batched=True, batch_size=None)\n" + WIDEN, "out = data.map(widen, **settings)", IS_TOP),
    Case("in a helper", "data = numbers(1500)\n" + WIDEN + "---\ndef build(rows):\n    return rows.map(widen, batched=True, batch_size=None)", "out = build(data)", IS_TOP),
    Case("in a loop", "parts = [Dataset.from_dict({'n': range(k, k + 800)}) for k in (0, 5000)]",
         "out = []\nfor part in parts:\n    out.append(part.map(lambda row: {'x': np.full(100_000, row['n'], 'f4')}))", "[Dataset.from_file(o.cache_files[0]['filename'])[1]['x'][0] for o in out] == [1, 5001]"),
    Case("filter", "data = numbers(1500)", "out = data.filter(lambda b: (np.array(b['n'])[:, None] + np.zeros(80_000)).max(1) % 2 == 0, batched=True)", "list(out['n']) == list(range(0, 1500, 2))"),
    Case("kept in memory", "data = numbers(1500)", "out = data.map(lambda b: {'x': np.ones((len(b['n']), 60_000), 'f4')}, batched=True, batch_size=None, keep_in_memory=True)", "len(out) == 1500 and sum(out[1499]['x']) == 60_000"),
    Case("write buffer, method", "data = numbers(800)\nclass Maker:\n    def make(self, row):\n        return {'x': np.full(80_000, row['n'], 'f4')}", "out = data.map(Maker().make, desc='wide')", "out[799]['x'][0] == 799"),
    Case("many processes", "data = numbers(1500)\n" + WIDEN, "out = data.map(widen, batched=True, batch_size=100, num_proc=12)", IS_TOP),
    Case("tolist", "data = numbers(1000)", "def f(row):\n    values = np.full(12_000, row['n'] / 4, 'f4')\n    return {'x': values.tolist()}\nout = data.map(f)", "out[6]['x'][-1] == 1.5 and len(out) == 1000"),
    Case("lists in", "data = on_disk(Dataset.from_dict({'x': list(np.arange(500, dtype='f4')[:, None] + np.zeros(30_000, 'f4'))}))",
         "out = data.map(lambda b: {'top': [float(np.max(x)) for x in b['x']]}, batched=True)", "list(out['top']) == list(range(500)) and type(out[0]['x']) is list"),
    Case("rates in a struct", STRUCTS + "\ndef prepare(row):\n    audio = row['audio']\n    return {'x': whisper(audio['array'], sampling_rate=16000).input_features[0]}", "out = clips.map(prepare)", ONE_PITCH),
    Case("rates from files", FILES, "def prepare(row):\n    wave, rate = sf.read(row['path'])\n    return {'x': whisper(wave, sampling_rate=16000).input_features[0]}\n\nout = clips.map(prepare)", ONE_PITCH),
    Case("rates, batched lambda", STRUCTS, "out = clips.map(lambda b: {'x': whisper([a['array'] for a in b['audio']], sampling_rate=16000).input_features}, batched=True)", ONE_PITCH),
    Case("rates, an object from two cells", FILES + "\nclass Prepare:\n    def __init__(self, extractor):\n        self.extractor = extractor\n    def __call__(self, row):\n"
         "        wave = sf.read(row['path'])[0]\n        return {'x': self.extractor(wave, sampling_rate=16000).input_features[0]}\n---\nprepare = Prepare(whisper)", "out = clips.map(prepare)", ONE_PITCH),
    Case("rates, Audio column", FILES + "\nclips = clips.cast_column('path', datasets.Audio())", "out = clips.map(lambda r: {'x': whisper(r['path']['array'], sampling_rate=16000).input_features[0]})", ONE_PITCH),
    Case("stereo, nested helper", "clips = Dataset.from_dict({'wave': [np.stack([tone(16000)] * 2, 1)] * 4})\ndef features(wave):\n    return whisper(np.array(wave), sampling_rate=16000).input_features[0]\n"
         "---\nprepare = functools.partial(lambda row, name: {name: features(row['wave'])}, name='x')", "out = clips.map(prepare)", ONE_PITCH),
    Case("feature_size", "clips = Dataset.from_dict({'wave': [tone(16000)] * 4})\nextractor = transformers.WhisperFeatureExtractor(feature_size=1)",
         "out = clips.map(lambda row: {'x': extractor(row['wave'], sampling_rate=16000).input_features[0]})", ONE_PITCH),
    Case("integers", "clips = Dataset.from_dict({'wave': [(tone(16000) * 32768).astype('i2')] * 4})", "out = clips.map(lambda row: {'x': whisper(row['wave'], sampling_rate=16000).input_features[0]})",
         "abs(np.max(out[0]['x']) - whisper(tone(16000), sampling_rate=16000).input_features.max()) < 0.01"),
    Case("padded by hand", RAGGED + "\nspeech = transformers.SpeechT5FeatureExtractor()\n" + PADS, "out = clips.map(prepare, batched=True, batch_size=None, keep_in_memory=True)", REAL_LENGTHS),
    Case("padded and normalised", RAGGED + "\nspeech = transformers.Wav2Vec2FeatureExtractor()", PADS + "\nout = clips.map(prepare, batched=True)",
         "np.allclose(out[0]['input_values'], speech(sf.read(clips[0]['path'], dtype='float32')[0], sampling_rate=16000).input_values[0], atol=1e-4)"),
    Case("padded to 4096", "data = texts(12_000)", "def encode(batch):\n    return bert(\n        batch['text'],\n        padding='max_length',  # as the tutorial does\n        truncation=True,\n        max_length=4096,\n    )\nout = data.map(encode, batched=True)", IDS.format(4096), 2000),
    Case("row by row", "data = texts(30_000)", "out = data.map(lambda row: bert(row['text'], truncation=True, max_length=64))", IDS.format(64)),
    Case("row by row, and sliced", "data = texts(30_000)", "out = data.map(lambda row: {'input_ids': bert(row['text'])['input_ids'][:512]})", IDS.format(512)),
    Case("long texts", "data = Dataset.from_dict({'text': [f'{n} ' + 'light on the river ' * 9000 for n in range(120)]})", "out = data.map(lambda b: bert(b['text'], truncation=True, max_length=32), batched=True)",
         "list(out['input_ids']) == bert([text[:999] for text in data['text']], truncation=True, max_length=32)['input_ids']"),
    Case("chunks", "data = texts(300)", "out = data.map(lambda b: {'word': [w for text in b['text'] for w in text.split()]}, batched=True)", "list(out['word']) == ' '.join(data['text']).split()"),
    Case("float labels", "data = Dataset.from_dict({'labels': [[0, 1], [1, 0]] * 20, 'n': range(40)})", "out = data.map(lambda row: {'labels': [float(v) for v in row['labels']]})", "repr(out[0]) == repr({'labels': [0.0, 1.0], 'n': 0})"),
    Case("gradients", "data = numbers(64)\nmodel = torch.nn.Linear(1, 4)", "out = data.map(lambda b: {'v': model(torch.tensor(b['n'])[:, None].float()).numpy()}, batched=True)", "np.allclose(out[1]['v'], (model.weight[:, 0] + model.bias).detach())"),
    Case("images", PHOTOS, "def pixels(batch):\n    arrays = np.stack([np.asarray(image, 'f4') for image in batch['image']])\n    return {'mean': arrays.mean((1, 2, 3))}\nout = photos.map(pixels, batched=True)", "abs(out[499]['mean'] - np.mean(photos[0]['image'])) < 0.1"),
    Case("images converted", PHOTOS, "out = photos.map(lambda row: {'image': row['image'].convert('RGBA')})", "out[3]['image'].mode == 'RGBA' and out[3]['n'] == 3"),
    Case("a leak", "data = numbers(2000)\nkept = []", "out = data.map(lambda row: kept.append(np.ones(40_000)) or {'v': 1})", "len(kept) == 2000"),
]  # fmt: skip
