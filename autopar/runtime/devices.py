"""Simulated devices."""

import ctypes
import os
import platform

import jax

from autopar.errors import MeshError, require_count
from autopar.limits import MOST_SIMULATED_DEVICES, require_at_most

PROCESS_COUNT = "AUTOPAR_NPROC"
"""The environment variable in which the launcher says how many processes it started."""

# Simulated devices take turns on a few cores, so one can wait long for another. By default XLA
# ends the process when a collective has waited for a minute.
_PATIENCE = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 600,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 1800,
}
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD, by their numbers in malloc.h.
_MALLOC_OPTIONS = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}


def simulate_devices(count: int) -> None:
    """Makes JAX see `count` CPU devices. Call it before JAX creates its first array.

    Calling it again with the same count does nothing, so a notebook cell can be run twice.
    Under `python -m autopar.launch`, the processes have `count` devices together.
    """
    require_count("The number of devices", count, MeshError)
    require_at_most("The number of simulated devices", count, MOST_SIMULATED_DEVICES, MeshError)
    processes = int(os.environ.get(PROCESS_COUNT, 1)) if jax.distributed.is_initialized() else 1
    if count % processes:
        raise MeshError(f"{processes} processes cannot share {count} devices. Use a multiple.")
    try:
        jax.config.update("jax_num_cpu_devices", int(count) // processes)
    except RuntimeError:
        devices = jax.devices()
        if (len(devices), devices[0].platform) == (count, "cpu"):
            return
        raise MeshError(
            f"Cannot simulate {count} devices: JAX has already started, with {len(devices)} "
            f"{devices[0].platform} device(s). Call ap.simulate_devices({count}) right after the "
            "imports, before any array exists. In a notebook, restart the kernel first."
        ) from None
    jax.config.update("jax_platforms", "cpu")
    keep_freed_memory()
    flags = os.environ.get("XLA_FLAGS", "")
    added = [f"{flag}={seconds}" for flag, seconds in _PATIENCE.items() if flag not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()


def keep_freed_memory() -> None:
    """Has glibc reuse freed buffers, as an accelerator's allocator does, unless the user tunes it.

    By default it returns them to the system, and page faults then take a sixth of a step's time.
    """
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
