"""The package works when installed the ways users install it, away from the checkout."""

import subprocess
import sys
import venv
import zipfile

import pytest

from tests.oracle import ROOT
from tests.test_docs import examples


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_readme_example_runs_from_an_install(source, tmp_path):
    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True, timeout=900)

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (target,) = tmp_path.glob("*.whl")
        folders = {name.split("/")[0] for name in zipfile.ZipFile(target).namelist()}
        assert {name for name in folders if "dist-info" not in name} == {"autopar"}
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", "--quiet", target)
    run(python, "-c", examples(ROOT / "README.md"))
