"""One process of a local launch: joins the others, then runs the user's script."""

import functools
import os
import runpy
import sys
import threading
import traceback
from pathlib import Path

import jax

from autopar.runtime.devices import PROCESS_COUNT, keep_freed_memory

LOOPBACK = "127.0.0.1"


def main() -> None:
    port, index, devices, is_module = map(int, sys.argv[1:5])
    sys.argv = sys.argv[5:]
    sys.path[0] = os.getcwd() if is_module else str(Path(sys.argv[0]).resolve().parent)
    threading.Thread(target=_exit_with_launcher, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _keep_gloo_on_loopback()
    keep_freed_memory()
    jax.config.update("jax_num_cpu_devices", devices)
    jax.distributed.initialize(
        f"{LOOPBACK}:{port}",
        int(os.environ[PROCESS_COUNT]),
        index,
        local_device_ids=list(range(index * devices, (index + 1) * devices)),
        cluster_detection_method="deactivate",
        coordinator_bind_address=f"{LOOPBACK}:{port}",
    )
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        if stop.code:
            _fail(stop.code if isinstance(stop.code, int) else 1)
    except BaseException:
        traceback.print_exc()
        _fail(1)


def _fail(status: int) -> None:
    """An orderly exit would wait for the other processes, which wait for this one."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _exit_with_launcher(pipe: int) -> None:
    os.read(pipe, 1)  # The launcher writes nothing, and its end closes however it dies.
    os._exit(1)


def _keep_gloo_on_loopback() -> None:
    """Gloo listens on what the host's name resolves to, and JAX has no option for that."""
    from jaxlib import _jax

    make = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(make, hostname=LOOPBACK)
