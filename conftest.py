"""Gives the tests, and the examples in docstrings, eight simulated devices."""

import os

import autopar as ap

# The suite's time goes into compiling tiny programs, not into running them.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"
ap.simulate_devices(8)
