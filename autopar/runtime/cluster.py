"""Refuses the ways of starting a job that would hang, or make each process train by itself."""

import contextlib
import functools
import os
import time
import uuid
from pathlib import Path

import jax
import numpy as np

from autopar.errors import MeshError, warn
from autopar.layout.topology import is_distributed
from autopar.runtime.shards import from_all_processes

# Where Slurm's `srun`, Open MPI, and MPICH and its kin say how many tasks they started.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_NODE_COUNTS = ("SLURM_STEP_NUM_NODES", "SLURM_JOB_NUM_NODES")
# A network file system may take this long to show a new file.
_LOOKS, _SECONDS_BETWEEN = 20, 0.25


def several_tasks() -> str | None:
    """The environment variable that says that this is one of a job's several tasks, if any does."""
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return "TPU_WORKER_HOSTNAMES"
    return next((name for name in _TASK_COUNTS if os.environ.get(name, "1") != "1"), None)


def several_nodes() -> str | None:
    """The same for a job with several nodes. Within a Slurm step, the step's own count decides."""
    name = next((name for name in _NODE_COUNTS if name in os.environ), None)
    return several_tasks() or (name if name and os.environ[name] != "1" else None)


def check_cluster() -> None:
    """Checks how the processes were started. All must call this together."""
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise MeshError(
            f"JAX has {jax.process_count()} processes, but jax.distributed is not initialized, so "
            "autopar would take them for one. Call jax.distributed.initialize() first in each."
        )
    if is_distributed():
        _require_shared_cache(_cache_folder())
    elif name := several_tasks():
        _warn_of_lone_process(name)


@functools.cache
def _warn_of_lone_process(name: str) -> None:
    warn(
        f"{name} is {os.environ[name]}, but this process has not joined the others, and so runs "
        "by itself. To train together, call jax.distributed.initialize() first in each."
    )


def _cache_folder() -> str:
    values = jax.config.values
    return str(
        (values["jax_enable_compilation_cache"] and values["jax_compilation_cache_dir"]) or ""
    )


@functools.cache
def _require_shared_cache(folder: str) -> None:
    """Only process 0 writes JAX's cache. If it alone finds a program, the others can wait for ever.

    They wait for its share of the autotuning, which it skips.
    """
    is_local = bool(folder) and "://" not in folder
    mark = np.frombuffer(uuid.uuid4().bytes, np.uint8)
    kinds = from_all_processes(np.array([bool(folder), is_local, *mark], np.uint8))
    lacking = np.flatnonzero((kinds[:, :2] != kinds[0, :2]).any(1))
    if not len(lacking) and is_local:
        lacking = _not_seeing(Path(folder, f".autopar-{kinds[0, 2:].tobytes().hex()}"))
    if len(lacking):
        raise MeshError(
            f"Process {lacking[0]} does not share the compilation cache of process 0, so it could "
            f"wait for ever on a later run. Here, in process {jax.process_index()}, the cache is "
            f"{folder or 'off'}. Give all one folder on a shared file system or in a bucket, or "
            "turn the cache off in all with JAX_ENABLE_COMPILATION_CACHE=0."
        )


def _not_seeing(mark: Path) -> np.ndarray:
    """The processes that do not see a file of process 0. None, if that cannot write there."""
    is_first = jax.process_index() == 0
    if is_first:
        with contextlib.suppress(OSError):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    from_all_processes(np.array(True))  # NFS would remember that an earlier look found nothing.
    for look in range(_LOOKS):
        seen = from_all_processes(np.array(any(mark.parent.glob(f"{mark.name}*"))))
        if seen.all() or not seen[0]:
            break
        time.sleep(_SECONDS_BETWEEN * bool(look))
    if is_first and seen[0]:
        mark.unlink()
    return np.flatnonzero(~seen & seen[0])
