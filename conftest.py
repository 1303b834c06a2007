"""Gives the tests, and the examples in docstrings, eight simulated devices."""

from tests.compiling import start_devices

start_devices()


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run each Nth test only")


def pytest_collection_modifyitems(config, items):
    """Some always run, since they meet JAX's changes first and are quick."""
    every, always = (
        config.getoption("every"),
        ("tests/ir/", "tests/rules/", "tests/serving/test_artifact.py::test_version"),
    )
    items[:] = [x for i, x in enumerate(items) if i % every == 0 or x.nodeid.startswith(always)]
