"""The first sentence of a stop agrees with its own figures."""

import pytest

from memguard.core.guard.shortage import Shortage
from tests.helpers import MB


@pytest.mark.parametrize(
    ("asked", "words"), [(950, "when 900 MB was free"), (850, "nearly all of"), (480, "already reserved")]
)
def test_a_request_is_set_against_what_was_free(asked, words):
    assert words in Shortage("cell", 100 * MB, 100 * MB, 1000 * MB, [], True, asked * MB).cause()
