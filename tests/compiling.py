"""The tests' time goes into compiling tiny programs, not into running them."""

import os

import jax

import autopar as ap

_FLAGS = "--xla_backend_optimization_level=0"
# These halve the time. Later releases lack the first, so there XLA's usual emitters are tested.
_FOR_JAX_0_10 = (
    "--xla_cpu_use_fusion_emitters=false --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)


def start_devices():
    flags = [_FLAGS, _FOR_JAX_0_10] if jax.__version_info__[:2] == (0, 10) else [_FLAGS]
    os.environ["XLA_FLAGS"] = " ".join([os.environ.get("XLA_FLAGS", ""), *flags])
    ap.simulate_devices(8)
