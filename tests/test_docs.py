"""The examples in the README and the docs run as they stand."""

import re

import pytest

from tests.oracle import ROOT, run_script


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S))


@pytest.mark.parametrize("page", ["README.md", "docs/placing.md", "docs/extending.md"])
def test_examples_run(page):
    assert run_script(examples(page))
