"""The examples in the README and the docs run as they stand, and their links lead somewhere."""

import inspect
import re

import pytest

import autopar as ap
from autopar import extend
from tests.oracle import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def marked(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name == "models.md"))


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if examples(page)])
def test_examples_run(page):
    printed = run_script(examples(page), 600)
    assert printed
    if page.name == "architecture.md":
        assert printed == "".join(re.findall(r"^```text\n(.*?)^```", page.read_text(), re.M | re.S))


def test_links_lead_to_files_and_headings():
    for page in PAGES:
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)
        for file, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
            anchors = {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings}
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_every_public_name_has_a_docstring():
    public = {
        name: getattr(module, name) for module in (ap, ap.ops, extend) for name in module.__all__
    }
    for owner, kind in [(name, x) for name, x in public.items() if inspect.isclass(x)]:
        members = {name: x for name, x in vars(kind).items() if not name.startswith("_")}
        is_code = lambda x: inspect.isroutine(x) or isinstance(x, property)  # noqa: E731
        public |= {f"{owner}.{name}": x for name, x in members.items() if is_code(x)}
    # A dataclass without one gets its signature for a docstring.
    assert not [n for n, x in public.items() if not x.__doc__ or x.__doc__.startswith(f"{n}(")]
