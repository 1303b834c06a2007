"""What the linters do not check of the library's source."""

import collections
import re

from tests.oracle import ROOT

SOURCE = ROOT / "autopar"


def test_each_class_name_has_one_meaning():
    texts = (path.read_text() for path in SOURCE.rglob("*.py"))
    counts = collections.Counter(
        x for text in texts for x in re.findall(r"^class (\w+)", text, re.M)
    )
    assert [name for name, count in counts.items() if count > 1] == []


def test_a_folders_guide_names_all_its_files_and_no_others():
    for guide in SOURCE.glob("*/**/__init__.py"):
        named = set(re.findall(r"(?<![\w/])\w+\.py\b", guide.read_text()))
        files = {path.name for path in guide.parent.glob("*.py")} - {guide.name}
        assert named == files or guide.parent.name in ("ops", "plots"), guide


def test_the_files_that_the_architecture_names_exist():
    text = (ROOT / "docs/architecture.md").read_text()
    for name in re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text):
        assert any((root / name).exists() for root in (ROOT, SOURCE, SOURCE / "compiler")), name
