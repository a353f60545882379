"""Every notebook runs in a real kernel, and shows its diagnosis and then its finished job."""

from pathlib import Path

import pytest

from notebooks.execute import execute, shown

FOLDER = Path(__file__).parents[3] / "notebooks"
IN_ORDER = {
    "quickstart": [
        "Too big as written",
        "whole-dataset-batch",
        "Plan:",
        "Done: 4,000 rows",
        "memguard stopped it",
    ],
    "preflight": [
        "2,000 rows",
        "Does not fit on the T4",
        "32 x 1,024",
        "gradient_accumulation_steps=",
        "steps: 2",
    ],
    "story_a_padded_clips": [
        "Too big",
        "mask-covers-padding",
        "whole-dataset-batch",
        "extractor(audio=audio",
        "real samples",
    ],
    "story_b_slow_container": ["thread-oversubscription", "set_num_threads(1)", "'train': 260"],
    "story_c_huge_list": [
        "handed 60,000 texts",
        "sentences[start : start + 10_000]",
        "rows in one turn: 10000",
    ],
    "story_d_large_tensor_file": [
        "was not loaded",
        "mmap=True",
        "shuffled epoch: 4000",
        "Dataset: 4000",
        "epoch 1: loss",
    ],
    "story_e_impossible_shape": [
        "shape-blowup",
        "feature_size=80",
        "(80, 3000)",
        "channels-as-batch",
        "mix_to_mono",
        "(80, 3000)",
    ],
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    text = rest = "\n".join(map(shown, execute(path).cells))
    for words in IN_ORDER[path.stem]:
        assert words in rest, text
        rest = rest.partition(words)[2]

    assert "Runs as written" not in text
