"""Well-written pipelines, at sizes where waste would show, get no finding at all."""

import pytest
import soundfile
import torch
import transformers

from tests.mapping.ml.notebook import Notebook

TEXTS = "data = synthetic.on_disk(folder, lambda: {'text': synthetic.many_texts(%d, 30, 0.8, 600)})\n"
CLIPS = (
    "paths = synthetic.audio_files(folder / 'clips', np.linspace(1, 12, 30))\n"
    "data = synthetic.on_disk(folder / 'data', lambda: {'audio': paths * 100, 'text': ['a b'] * 3000})\n"
)
IMAGES = (
    "paths = synthetic.image_files(folder / 'images', [(320 + 8 * n, 240) for n in range(20)])\n"
    "data = synthetic.on_disk(folder / 'data', lambda: {'image': paths * 200, 'label': [0, 1] * 2000})\n"
    "data = data.cast_column('image', Image())\n"
)
PIPELINES = {
    "tokenizing": TEXTS % 200_000
    + "data.map(lambda batch: bert(batch['text'], truncation=True), batched=True)",
    "packing": TEXTS % 200_000
    + """def pack(batch):
    ids = [token for row in bert(batch['text']).input_ids for token in row]
    return {'input_ids': [ids[start : start + 128] for start in range(0, len(ids) - 127, 128)]}
data.map(pack, batched=True, remove_columns='text', num_proc=2)""",
    "sliding windows": TEXTS
    % 50_000
    + "data.map(lambda batch: {'input_ids': bert(batch['text'], truncation=True, max_length=64, stride=16, "
    "return_overflowing_tokens=True).input_ids}, batched=True, remove_columns='text')",
    "text clean-up": TEXTS % 500_000
    + "data.map(lambda row: {'text': ' '.join(row['text'].lower().split())})",
    "deduplication": TEXTS % 200_000
    + "seen = set()\ndata.filter(lambda row: not (hash(row['text']) in seen or seen.add(hash(row['text']))))",
    "sentence vectors": TEXTS % 5000
    + """model = transformers.AutoModel.from_pretrained('sentence-transformers/all-MiniLM-L6-v2')
data = data.select(np.argsort([len(text) for text in data['text']])).flatten_indices()
@torch.inference_mode()
def embed(batch):
    inputs = bert(batch['text'], padding=True, truncation=True, max_length=128, return_tensors='pt')
    return {'vector': model(**inputs).last_hidden_state[:, 0].numpy()}
data.map(embed, batched=True, batch_size=32)""",
    "whisper features": CLIPS
    + """whisper = transformers.WhisperFeatureExtractor()
def prepare(row):
    features = whisper(row['audio']['array'], sampling_rate=row['audio']['sampling_rate']).input_features[0]
    return {'input_features': features, 'labels': bert(row['text']).input_ids}
data.cast_column('audio', Audio(sampling_rate=16000)).map(prepare, remove_columns='audio', writer_batch_size=50)""",
    "wav2vec2 inputs": CLIPS
    + """extractor = transformers.Wav2Vec2FeatureExtractor()
def prepare(batch):
    return extractor([soundfile.read(path, dtype='float32')[0] for path in batch['audio']], sampling_rate=16000)
data.map(prepare, batched=True, batch_size=32)""",
    "image features": IMAGES
    + """processor = transformers.ViTImageProcessor()
data.map(lambda batch: processor(batch['image'], return_tensors='np'), batched=True, batch_size=32)""",
    "label filter": IMAGES + "data.filter(lambda label: label == 1, input_columns='label')",
}

SLOW_ROWS = ("sentence vectors", "whisper features", "wav2vec2 inputs", "image features")


@pytest.mark.parametrize("name", PIPELINES)
def test_no_finding(name, bert, fake, tmp_path):
    if name in SLOW_ROWS:
        fake.row_seconds = 0.01
    notebook = Notebook(
        folder=tmp_path / "data", bert=bert, soundfile=soundfile, torch=torch, transformers=transformers
    )
    notebook.room = 4000
    report = notebook.profile(PIPELINES[name])
    assert (report.verdict, report.findings) == ("fits", ())
