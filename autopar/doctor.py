"""Checks autopar on these devices and processes, and measures them beside the planner's figures.

Start it as you start your training script. It takes about a minute.
"""

import argparse
import faulthandler
import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar._version import __version__
from autopar.api.check import check
from autopar.api.parallelize import parallelize
from autopar.errors import AutoparError, MeshError
from autopar.layout.mesh import make_mesh
from autopar.layout.topology import can_put_across_processes, is_distributed
from autopar.options.hardware import Hardware, is_cpu, this_machine
from autopar.runtime.calibrate import calibrate, devices_by_slice
from autopar.runtime.cluster import check_cluster, several_tasks
from autopar.runtime.devices import simulate_devices

__all__: list[str] = []

_WIDTH, _LAYERS, _MICRO_BATCHES, _POSITIONS = 64, 4, 4, 1024
# One device must hold the scores of every device's sequence.
_MOST_FOR_ATTENTION = 256
# A measured rate is remarked on if it is off by more than this factor.
_NOTABLE = 1.5


class _Trial(NamedTuple):
    name: str
    axes: dict[str, int]
    strategy: dict[str, Any]


def _mlp_step(params: Any, moments: Any, batch: jax.Array) -> tuple[Any, Any, jax.Array]:
    def loss_fn(params: Any) -> jax.Array:
        x = batch
        for up, down in params:
            x = x + jnp.tanh(x @ up) @ down
        return jnp.mean(x**2)

    loss, grads = jax.value_and_grad(loss_fn)(params)
    moments = jax.tree.map(lambda m, g: 0.9 * m + g, moments, grads)
    return jax.tree.map(lambda w, m: w - 0.1 * m, params, moments), moments, loss


def _attention_gradient(weights: jax.Array, batch: jax.Array) -> jax.Array:
    def loss_fn(weights: jax.Array) -> jax.Array:
        q, k, v = (batch @ weight.astype(batch.dtype) for weight in weights)
        return jnp.mean(
            jax.nn.dot_product_attention(q, k, v, is_causal=True).astype("float32") ** 2
        )

    return jax.grad(loss_fn)(weights)


def _trials(devices: int) -> Iterator[_Trial]:
    pair = 2 if devices % 2 == 0 else 1
    pipeline = {"accumulate_steps": _MICRO_BATCHES}
    for executor in ("jobs", "single_program"):
        strategy: dict[str, Any] = {"pipeline": pipeline | {"executor": executor}}
        yield _Trial(f"executor {executor}", {"pp": pair, "fsdp": devices // pair}, strategy)
    if pair > 1:
        strategy = {"build": {"collective_matmul": True}}
        yield _Trial("tensor parallelism", {"dp": devices // pair, "tp": pair}, strategy)
    strategy = {"pipeline": pipeline, "offload": {"optimizer": True, "activations": True}}
    yield _Trial("offloading", {"fsdp": devices}, strategy)


def _checks(devices: int) -> Iterator[tuple[str, Callable[[], dict[str, float]]]]:
    """Each check's name, and a function that gives its errors against one device."""

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    rng = np.random.default_rng(0)
    params = [
        (normal(_WIDTH, 2 * _WIDTH) / 8, normal(2 * _WIDTH, _WIDTH) / 16) for _ in range(_LAYERS)
    ]
    args = params, jax.tree.map(np.zeros_like, params), normal(8 * devices, _WIDTH)
    for name, axes, strategy in _trials(devices):
        step = parallelize(_mlp_step, mesh := make_mesh(**axes), strategy=strategy)
        yield f"{name} on {mesh}", functools.partial(_in_float32, step, args)
    if devices > _MOST_FOR_ATTENTION:
        return
    mesh, batch = make_mesh(dp=devices), normal(devices, _POSITIONS, 1, _WIDTH).astype(jnp.bfloat16)
    step, weights = parallelize(_attention_gradient, mesh), normal(3, _WIDTH, _WIDTH) / 8
    yield f"attention in bfloat16 on {mesh}", lambda: check(step, weights, batch, rtol=2e-2)


def _in_float32(step: Any, args: Any) -> dict[str, float]:
    with jax.default_matmul_precision("highest"):
        return check(step, *args)


def _say(text: str = "", end: str = "\n") -> None:
    if jax.process_index() == 0:
        print(text, end=end, flush=True)


def _describe(hardware: Hardware) -> None:
    kind = jax.devices()[0].device_kind
    _say(f"autopar {__version__}, JAX {jax.__version__}, Python {sys.version.split()[0]}")
    _say(f"{jax.device_count()} x {kind} in {jax.process_count()} process(es): {hardware.name}")
    if is_distributed():
        way = "device_put" if can_put_across_processes() else "ppermute, which holds up both stages"
        _say(f"Transfers between processes use {way}.")


def _run_checks(patience: float) -> int:
    """Prints each check's outcome, and returns how many failed."""
    failures = 0
    _say("\nThe worst relative error against one device:")
    for name, run in _checks(jax.device_count()):
        _say(f"  {name:50}", end="")
        faulthandler.dump_traceback_later(patience, exit=True)
        try:
            _say(f"ok  {max(run().values()):.1e}")
        except (AutoparError, jax.errors.JaxRuntimeError) as error:
            print(f"FAILED in process {jax.process_index()}: {error}", flush=True)
            failures += 1
    return failures


def _show_rates(planned: Hardware, measured: Hardware) -> None:
    slices, size = devices_by_slice(planned).shape
    links = planned.link_efficiency or planned.efficiency
    rows = [
        ("bfloat16 matmul, TFLOP/s", "flops", 1e-12, planned.efficiency),
        ("float32 matmul, TFLOP/s", "float32_flops", 1e-12, planned.efficiency),
        ("memory, GB/s", "memory_bandwidth", 1e-9, planned.memory_efficiency or planned.efficiency),
    ]
    for link, name, count in ("inside", "fast links", size), ("between", "network", slices):
        if count > 1:
            rows.append((f"{name}, GB/s", f"{link}_bandwidth", 1e-9, links))
            rows.append((f"{name}, latency in microseconds", f"{link}_latency", 1e6, 1.0))
    _say(f"\n{'Rates of one device:':40}{'measured':>10}{'planner':>10}{'ratio':>8}")
    ratios = []
    for name, field, unit, share in rows:
        found, assumed = unit * getattr(measured, field), unit * share * getattr(planned, field)
        ratios.append(found / assumed)
        _say(f"  {name:38}{found:10.4g}{assumed:10.4g}{ratios[-1]:8.2f}")
    if not is_cpu(planned) and not all(1 / _NOTABLE < ratio < _NOTABLE for ratio in ratios):
        _say("To plan with the measured rates, give ap.Auto(hardware=ap.calibrate()).")


def _join(given: Sequence[str] | None, is_simulated: bool) -> None:
    """A TPU pod's workers may show no sign of each other, so with libtpu it asks JAX to look."""
    has_tpu = not is_simulated and importlib.util.find_spec("libtpu") is not None
    if jax.distributed.is_initialized() or not (given or several_tasks() or has_tpu):
        return
    try:
        where: list[Any] = [given[0], *map(int, given[1:])] if given else []
        jax.distributed.initialize(*where)
    except ValueError as error:
        if given or several_tasks():
            raise MeshError(
                f"The processes cannot be joined: {error} Give each of them --join."
            ) from None


def _main() -> int:
    parser = argparse.ArgumentParser(prog="python -m autopar.doctor", description=__doc__)
    parser.add_argument("--simulate", type=int, metavar="N", help="use N simulated CPU devices")
    parser.add_argument(
        "--patience",
        type=float,
        default=300,
        metavar="SECONDS",
        help="after so long in one check, print where it hangs, and stop (default: 300)",
    )
    parser.add_argument(
        "--join",
        nargs=3,
        metavar=("ADDRESS:PORT", "COUNT", "INDEX"),
        help="join COUNT processes, where JAX cannot find them itself, as under Kubernetes",
    )
    options, start = parser.parse_args(), time.perf_counter()
    if not 0 < options.patience < 1e6:
        parser.error("--patience must be a positive number of seconds, under a million")
    try:
        faulthandler.dump_traceback_later(options.patience, exit=True)
        _join(options.join, options.simulate is not None)
        if options.simulate is not None:
            simulate_devices(options.simulate)
        check_cluster()
    except AutoparError as error:
        parser.exit(1, f"{error}\n")
    _describe(this_machine())
    failures = _run_checks(options.patience)
    faulthandler.dump_traceback_later(options.patience, exit=True)
    _show_rates(this_machine(), calibrate())
    faulthandler.cancel_dump_traceback_later()
    verdict = (
        f"{failures} check(s) failed: please report this output." if failures else "All is well."
    )
    _say(f"\n{verdict} That took {time.perf_counter() - start:.0f} s.")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(_main())
