"""Converts `scan`, `while` and `cond` to ops with regions (see `Op`), and reads `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from autopar.ir import compat
from autopar.ir.program import Op, Program

ReadRegion = Callable[[Any, Op], Program]
"""Reads one body of an op, given as a jaxpr or as a function of the op's operands."""


def _read_scan(op: Op, read: ReadRegion) -> Op:
    consts, carry = compat.scan_arity(op.params)
    params = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    params |= {"num_consts": consts, "num_carry": carry}
    return op.replace(params=params, regions=(read(op.params["jaxpr"], op),))


def _read_cond(op: Op, read: ReadRegion) -> Op:
    """Moves the branch index from the first operand to the last."""
    params = dict(op.params)
    index, *operands = op.inputs
    branches = [read(branch, op) for branch in params.pop("branches")]
    regions = tuple(b.replace(inputs=(*b.inputs, index.like())) for b in branches)
    return op.replace(inputs=(*operands, index), params=params, regions=regions)


def _read_while(op: Op, read: ReadRegion) -> Op:
    """Retraces the body and the predicate, so that each takes all of the op's operands."""
    cond_consts, body_consts = op.params["cond_nconsts"], op.params["body_nconsts"]
    num_consts = cond_consts + body_consts
    test, step = (jaxpr_as_fun(op.params[k]) for k in ("cond_jaxpr", "body_jaxpr"))
    # Under `vmap` the predicate is an array, as each example stops on its own. The loop runs until
    # all have stopped, and a mask freezes the carries of those that are done.
    masked = op.params["cond_jaxpr"].out_avals[0].ndim > 0

    def running(*args: Any) -> Any:
        return test(*args[:cond_consts], *args[num_consts:])[0]

    def body(*args: Any) -> list[Any]:
        stepped = step(*args[cond_consts:])
        if not masked:
            return stepped
        mask = running(*args)
        return [
            jax.lax.select(jax.lax.broadcast_in_dim(mask, new.shape, range(mask.ndim)), new, old)
            for new, old in zip(stepped, args[num_consts:], strict=True)
        ]

    regions = [body, lambda *args: running(*args).any()]
    params = {"num_consts": num_consts, "num_carry": len(op.outputs), "masked": masked}
    return op.replace(params=params, regions=tuple(read(r, op) for r in regions))


def _read_shard_map(op: Op, read: ReadRegion) -> Op:
    """Keeps the body as a param, not a region: it has the user's collectives, so cannot shard."""
    manual = op.params["newly_manual_axes"]
    axes = {axis: size for axis, size in op.params["mesh"].shape.items() if axis in manual}
    specs = {name: op.params[name] for name in ("in_specs", "out_specs")}
    return op.replace(params={"body": read(op.params["jaxpr"], op), "axes": axes, **specs})


READERS = {
    "shard_map": _read_shard_map,
    "cond": _read_cond,
    "scan": _read_scan,
    "while": _read_while,
}
