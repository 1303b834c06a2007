"""A slice of the random programs. `python -m tests.fuzz.run` runs any number."""

import pytest

from tests.fuzz.run import is_good, verdicts


@pytest.mark.parametrize("first", range(0, 36, 6))
@pytest.mark.wide(6)
def test_random_programs_match_one_device_or_are_refused_by_line(first):
    found = verdicts(range(first, first + 6))
    assert not {seed: text for seed, text in found.items() if not is_good(text)}
    assert list(found.values()).count("refused") < 3
