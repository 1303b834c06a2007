"""Gives the tests, and the examples in docstrings, eight simulated devices."""

import os

import autopar as ap

# The suite's time goes into compiling tiny programs, not into running them.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
ap.simulate_devices(8)


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run each Nth test only")


def pytest_collection_modifyitems(config, items):
    """Some always run, since they meet JAX's changes first and are quick."""
    every, always = (
        config.getoption("every"),
        ("tests/ir/", "tests/rules/", "tests/serving/test_artifact.py::test_version"),
    )
    items[:] = [x for i, x in enumerate(items) if i % every == 0 or x.nodeid.startswith(always)]
