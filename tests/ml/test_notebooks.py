"""Every notebook runs in a real kernel, and shows its diagnosis and then its finished job."""

from pathlib import Path

import pytest

from notebooks.execute import execute, shown

FOLDER = Path(__file__).parents[2] / "notebooks"
IN_ORDER = {
    "quickstart": ["Too big as written", "whole-dataset-batch", "Plan:", "Done: 4,000 rows"],
    "story_a_padded_clips": [
        "Too big",
        "mask-covers-padding",
        "whole-dataset-batch",
        "Done: 500 rows",
        "real samples",
    ],
    "story_b_slow_container": ["thread-oversubscription", "1 thread each", "Done: 300 rows"],
    "story_c_huge_list": ["handed 60,000 texts", "memguard.map(", "Done: 60,000 rows"],
    "story_d_large_tensor_file": ["was not loaded", "mmap=True", "shuffled epoch: 4000", "Dataset: 4000"],
    "story_e_impossible_shape": [
        "shape-blowup",
        "feature_size=1",
        "Done: 5",
        "channels-as-batch",
        "(80, 3000)",
    ],
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path):
    text = rest = "\n".join(map(shown, execute(path).cells))
    for words in IN_ORDER[path.stem]:
        assert words in rest, text
        rest = rest.partition(words)[2]
