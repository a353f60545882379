"""Lines are put into the user's text without breaking it."""

import ast
from types import SimpleNamespace

import pytest

from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.text import Source


def last_statement(text):
    source = Source("", text)
    return SimpleNamespace(source=source, node=source.tree.body[-1])


def test_a_line_goes_above_a_functions_decorators():
    place = last_statement("@cache\ndef f(): pass")
    assert (
        splices.applied(place.source, [splices.before(place, "import gc")])
        == "import gc\n@cache\ndef f(): pass"
    )


@pytest.mark.parametrize("indent", ["    ", "\t"], ids=["spaces", "tabs"])
def test_a_block_keeps_the_statement_and_its_strings_as_they_were(indent):
    place = last_statement(f'for row in rows:\n{indent}f("""a\n  b""")  # why')
    (block,) = ast.parse(splices.applied(place.source, splices.under(place, "with quiet():"))).body
    assert [ast.dump(each) for each in block.body] == [ast.dump(place.node)]


def test_nothing_is_put_above_a_statement_that_shares_its_line():
    with pytest.raises(CannotEdit):
        splices.before(last_statement("a = 1; b = 2"), "import gc")
