"""Gives the tests, and the examples in docstrings, eight simulated devices."""

import collections
import gc
import math
import os
import pathlib

import jax
import pytest

from tests.compiling import start_devices


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=1, metavar="N", help="run each Nth test only")
    parser.addoption("--gpu", action="store_true", help="use the real device, for -m one_device")


def pytest_configure(config):
    # JAX's caches hold millions of objects, and each full collection walks them all.
    gc.set_threshold(100_000)
    if config.getoption("gpu"):  # A GPU would round the operands of float32 matmuls.
        jax.config.update("jax_default_matmul_precision", "highest")
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The workers share it.
    else:
        start_devices()


def _mark_wide_matrices(items):
    """Steps of the golden ratio pick the quick cases, since a stride would miss a parameter."""
    cases = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("wide") and not item.get_closest_marker("slow"):
            cases[item.function].append(item)
    for found in cases.values():
        (n,) = found[0].get_closest_marker("wide").args
        order = sorted(range(len(found)), key=lambda i: (i + 1) * 0.618034 % 1)
        for i in order[math.ceil(len(found) / n) :]:
            found[i].add_marker(pytest.mark.slow)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Some always run, since they meet JAX's changes first and are quick."""
    _mark_wide_matrices(items)
    every, always = (
        config.getoption("every"),
        ("tests/ir/", "tests/rules/", "tests/serving/test_artifact.py::test_version"),
    )
    items[:] = [x for i, x in enumerate(items) if i % every == 0 or x.nodeid.startswith(always)]


@pytest.fixture(autouse=True, scope="module")
def _few_compiled_programs():
    """Each compiled kernel maps some memory, and Linux allows a process 65,530 mappings."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 25_000:
        jax.clear_caches()
        gc.collect()
