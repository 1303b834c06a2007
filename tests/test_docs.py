"""The examples in the README and the docs run as they stand."""

import re

import pytest

from tests.oracle import ROOT, run_script

PAGES = [
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "checkpoints",
            "fusion",
            "training",
            "executors",
            "extending",
            "pipelines",
            "placing",
            "planner",
            "serving",
            "sharding",
        )
    ),
]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S))


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page):
    assert run_script(examples(page))
