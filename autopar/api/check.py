"""`check`: compares a parallelized step with the same function on one device."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.api import trees
from autopar.api.call import Call, FlatFunction
from autopar.api.parallelize import Step
from autopar.api.planned import PlannedStep, TracedStep, trace_step
from autopar.errors import ArgumentError, MismatchError
from autopar.ir import compat
from autopar.ir.edit import dependents, prune, substitute
from autopar.ir.evaluate import evaluate
from autopar.ir.origin import Role
from autopar.ir.program import Program, Value
from autopar.pipeline.boundary import Boundary
from autopar.runtime.arrays import gather

_MOST_SHOWN = 5


def check(step: Step, *args: Any, rtol: float = 1e-5, **kwargs: Any) -> dict[str, float]:
    """Runs `step` on its mesh and its function on one device, and compares them leaf by leaf.

    Gradients are compared where they enter the optimizer. What follows from them is compared
    with one device's result for the same gradients, so Adam's magnifying the noise on a zero
    gradient raises no alarm. Nothing is donated or updated.

    Returns:
        The relative L2 error of each result and gradient, by name.

    Raises:
        MismatchError: An error exceeds `rtol`, or the replicas of an array differ by that much.
    """
    if not isinstance(step, Step):
        raise ArgumentError(f"check needs the result of ap.parallelize, but got {step!r}.")
    with trees.tracking_objects():
        call = Call(step._signature, args, kwargs)
        call.require_data()
        traced = trace_step(step._request, call)
    program, count = traced.program, len(traced.program.outputs)
    gradients = _gradients(prune(program))
    arrays, _ = PlannedStep(step._request, _probing(traced, gradients), call).run(call.leaves)
    found = gather(arrays)

    inputs = gather([*call.leaves, *traced.captured])
    follows = dependents(program, gradients) - set(gradients)
    direct = [i for i, value in enumerate(program.outputs) if value not in follows]
    flat = FlatFunction(step._request.fn, call)
    with compat.no_ambient_mesh():
        plain = jax.jit(lambda *xs: [x for i, x in enumerate(flat(*xs)) if i in direct])
        fed = _fed_with(program, gradients)
        expected = jax.jit(lambda *xs: evaluate(fed, xs))(*inputs, *found[count:])
        for i, array in zip(direct, plain(*inputs[: len(call.leaves)]), strict=True):
            expected[i] = array

    labels = [".".join(path) for path in traced.result.paths] + _gradient_labels(traced, gradients)
    is_gradient = [value in gradients for value in (*program.outputs, *gradients)]
    noise = rtol * _root_mean_square([_numbers(x) for x in expected[count:]])
    errors = {
        label: _error(array, _numbers(reference), noise if is_noisy else 0.0)
        for label, array, reference, is_noisy in zip(
            labels, arrays, expected, is_gradient, strict=True
        )
    }
    _raise_if_beyond(errors, rtol)
    return errors


def _gradients(program: Program) -> dict[Value, None]:
    """The results of backward ops that the rest of the step reads."""
    used = {v for op in program.ops if op.role is not Role.BACKWARD for v in op.inputs}
    made = (value for op in program.ops if op.role is Role.BACKWARD for value in op.outputs)
    return dict.fromkeys(value for value in made if value in used or value in program.outputs)


def _probing(traced: TracedStep, gradients: Mapping[Value, None]) -> TracedStep:
    """The step with its gradients as further outputs, and with nothing donated."""
    program = traced.program.replace(outputs=(*traced.program.outputs, *gradients))
    leaves = tuple(dataclasses.replace(leaf, donated=False) for leaf in traced.boundary.leaves)
    boundary = Boundary(leaves, (*traced.boundary.replaces, *[None] * len(gradients)))
    return dataclasses.replace(traced, program=program, boundary=boundary)


def _fed_with(program: Program, gradients: Mapping[Value, None]) -> Program:
    """The step that returns its own gradients, but goes on with those given as further inputs."""
    given = {value: value.like() for value in gradients}
    ops = [
        op if op.role is Role.BACKWARD else op.replace(inputs=substitute(op.inputs, given))
        for op in program.ops
    ]
    inputs = (*program.inputs, *given.values())
    return prune(Program(inputs, tuple(ops), (*program.outputs, *gradients)))


def _gradient_labels(traced: TracedStep, gradients: Mapping[Value, None]) -> list[str]:
    """Names each gradient after the weight that it goes on to replace."""
    program, boundary = traced.program, traced.boundary
    model_reads = {v for op in program.ops if op.role is Role.FORWARD for v in op.inputs}
    updates = {
        value: boundary.leaves[old].path
        for value, old in zip(program.outputs, boundary.replaces, strict=True)
        if old is not None and program.inputs[old] in model_reads
    }
    for op in reversed(program.ops):
        for result in op.outputs:
            if result in updates and op.role is not Role.BACKWARD:
                same_shape = [value for value in op.inputs if value.shape == result.shape]
                updates.update((v, updates[result]) for v in same_shape if v not in updates)
    labels: dict[str, None] = {}
    for i, value in enumerate(gradients):
        label = f"gradient of {updates.get(value)}"
        if value not in updates or label in labels:
            label = f"gradient {i} from {program.producers[value].source}"
        labels[label] = None
    return list(labels)


def _numbers(array: Any) -> np.ndarray:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    array = np.asarray(array)
    is_rounded = jnp.issubdtype(array.dtype, np.floating) and array.dtype.itemsize < 4
    return array.astype(np.float32) if is_rounded else array


def _root_mean_square(arrays: Sequence[np.ndarray]) -> float:
    total = sum(_norm(array[np.isfinite(array)]) ** 2 for array in arrays)
    return (total / max(1, sum(array.size for array in arrays))) ** 0.5


def _norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(np.abs(array), dtype=np.float64).sum()))


def _error(array: jax.Array, expected: np.ndarray, noise: float) -> float:
    """The relative L2 error of the worst replica. Entries of the size of `noise` count as zero."""
    squares: dict[int, float] = {}
    for shard in array.addressable_shards:
        found, wanted = _numbers(shard.data), expected[shard.index]
        if expected.dtype.kind not in "fc":
            distance = 0.0 if np.array_equal(found, wanted) else np.inf
        else:
            differs = (found != wanted) & ~(np.isnan(found) & np.isnan(wanted))
            distance = np.nan_to_num(
                _norm(found[differs] - wanted[differs]), nan=np.inf, posinf=np.inf
            )
        squares[shard.replica_id] = squares.get(shard.replica_id, 0.0) + distance**2
    worst, size = max(squares.values()) ** 0.5, _norm(expected[np.isfinite(expected)] * 1.0)
    if worst == 0 or max(worst, size) <= noise * expected.size**0.5:
        return 0.0
    return worst / size if size else np.inf


def _raise_if_beyond(errors: Mapping[str, float], rtol: float) -> None:
    beyond = sorted((label for label in errors if errors[label] > rtol), key=lambda k: -errors[k])
    if beyond:
        lines = "".join(f"\n  {label}: {errors[label]:.2e}" for label in beyond[:_MOST_SHOWN])
        raise MismatchError(
            f"{len(beyond)} of {len(errors)} leaves differ from one device's by more than "
            f"rtol={rtol:g} (relative L2). The worst:{lines}\n"
            "Steps that compute in bfloat16 or float16 need an rtol near 2e-2."
        )
