"""The notebooks run, and what is stored of them can be read on a code host."""

import re
import subprocess
import sys

import nbformat
import pytest

from tests.oracle import ROOT

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize(
    "path",
    [pytest.param(x, marks=[pytest.mark.slow] * (x.name[0] in "456")) for x in NOTEBOOKS],
    ids=lambda x: x.stem,
)
@pytest.mark.wide(3)
def test_a_notebook_runs(path):
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr


def test_notebooks_hold_their_pictures_and_use_only_the_public_api():
    for path in NOTEBOOKS:
        cells = [x for x in nbformat.read(path, 4).cells if x.cell_type == "code"]
        assert any("image/png" in x.get("data", {}) for cell in cells for x in cell.outputs), path
        assert not any(re.search(r"autopar\.\w|\._[a-z]", cell.source) for cell in cells), path
