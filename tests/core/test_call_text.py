"""Edits to a call keep the layout and the comments around them."""

import pytest

from memguard.core.source.edits import CannotEdit, comment, dedented, edited_call
from memguard.core.source.fixes import NOWHERE, CallEdit, Wrap


@pytest.mark.parametrize(
    ("before", "keywords", "after"),
    [
        ("d.map(f)", {"n": "2"}, "d.map(f, n=2)"),
        ("d.map()", {"n": "2"}, "d.map(n=2)"),
        ("d.map(f, n = (1), é='é')", {"n": "2"}, "d.map(f, n = 2, é='é')"),
        ("d.map(f, 1)", {"n": "2"}, "d.map(f, 2)"),
        ("d.map(f, **more)", {"m": "2"}, "d.map(f, **dict(more, m=2))"),
        ("d.map(\n  f  # why\n)", {"m": "2"}, "d.map(\n  f,  # why\n  m=2,\n)"),
        ("d.map(\n  f,\n  m=1,  # why\n  k=3,\n)", {"m": None}, "d.map(\n  f,\n  k=3,\n)"),
        ("d.map(f, m=1, k=3)", {"m": None, "absent": None}, "d.map(f, k=3)"),
        ("d.map(g, m=1)\n.map(f, m=1)", {"m": "2"}, "d.map(g, m=1)\n.map(f, m=2)"),
    ],
)
def test_keywords(before, keywords, after):
    assert edited_call(before, CallEdit(NOWHERE, keywords, parameters=("function", "n"))) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f(a + b)", "f((a + b)[:2])"),
        ("f((a) + (b))", "f(((a) + (b))[:2])"),
        ("f(text=a.b)", "f(text=a.b[:2])"),
    ],
)
def test_a_wrap_binds_to_the_whole_input(before, after):
    assert edited_call(before, CallEdit(NOWHERE, first=(Wrap(after="[:2]"),))) == after


def test_a_keyword_that_either_of_two_dicts_may_hold_is_not_added():
    with pytest.raises(CannotEdit):
        edited_call("d.map(f, **one, **two)", CallEdit(NOWHERE, {"n": "2"}))


def test_dedenting_leaves_a_strings_own_lines_alone():
    assert dedented('    x = f("""a\n    b""",\n        1)') == 'x = f("""a\n    b""",\n    1)'


def test_a_comment_stays_one():
    assert comment("name\nimport os\rimport sys") == "# name import os import sys"
