"""Photograph each state of the panels, in both themes.

python -m tests.browser.screenshots FOLDER [WIDTH]    docs/panel.png is its done-Light.png
"""

import re
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.lab import open_lab

SETUP = """%load_ext memguard
import numpy as np, soundfile, transformers
from datasets import Dataset, DatasetDict
rng = np.random.default_rng(0)
paths = [f"clip{n}.wav" for n in range(100)]
for path in paths:
    soundfile.write(path, 0.1 * rng.standard_normal(int(16_000 * rng.uniform(1, 8))), 16_000)
train = Dataset.from_dict({"path": paths * 50})
splits = DatasetDict(train=train.select(range(3000)), test=train.select(range(500)))
extractor = transformers.SpeechT5FeatureExtractor()
def preprocess(batch):
    audio = [soundfile.read(path, dtype="float32")[0] for path in batch["path"]]
    return extractor(audio=audio, sampling_rate=16000, padding="longest", return_tensors="np")
whisper = transformers.WhisperFeatureExtractor()
def features(row):
    return {"features": whisper(soundfile.read(row["path"])[0], sampling_rate=16000).input_features[0, :, ::20]}
"""
CALL = "train = train.map(preprocess, batched=True, batch_size=None, keep_in_memory=True)"
STATES = {
    "profile": f"%%memguard profile --memory-limit 4GB\n{CALL}",
    "live": "%%memguard --memory-limit 2GB\nout = splits.map(features)",
    "fails": "%%memguard\nout = train.map(lambda row: row['<b>text</b>'])",
    "done": f"%%memguard --memory-limit 4GB\n{CALL}",
    "status": "%memguard status",
}


def main(target, width="1000"):
    with tempfile.TemporaryDirectory() as folder, open_lab(Path(folder), int(width), scale=1.5) as lab:

        def photograph(number, name):
            for theme in ("Dark", "Light"):
                lab.theme(theme)
                lab.cell(number).screenshot(path=f"{target}/{name}-{theme}.png")

        lab.create(
            "a.ipynb", ["import warnings; warnings.simplefilter('ignore')\n" + SETUP, *STATES.values()]
        )
        lab.run(0)
        lab.page.add_style_tag(content=".jp-cell-toolbar {display: none}")
        for number, name in enumerate(STATES, 1):
            output = lab.run(number, wait=name != "live")
            if name == "live":
                expect(output).to_contain_text(re.compile(r"train: \d{3} of"), timeout=60_000)
                photograph(number, name)
                lab.command("notebook:interrupt-kernel")
                expect(output).to_contain_text("KeyboardInterrupt")
                name = "interrupted"
            lab.page.wait_for_timeout(1000)
            photograph(number, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
