"""Everything that differs between the supported JAX releases, detected by feature, not version."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval

_EQUINOX_REDUCTIONS = {"unvmap_all": "all", "unvmap_any": "any", "unvmap_max": "max"}
_HIGH_LEVEL = {"CustomJVPTraced": "custom_jvp_call", "RematTraced": "remat2"}


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr and its constants, whether or not this JAX has a `ClosedJaxpr` type."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def used_inputs(jaxpr: Any) -> Sequence[bool]:
    """For each of a jaxpr's inputs, whether any output depends on it."""
    jaxpr, _ = open_jaxpr(jaxpr)
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]


def literal_data(literal: Any) -> Any:
    """A literal's value. One traced under a mesh is copied to NumPy, so that it drops the mesh."""
    if literal.aval.sharding.mesh.empty:
        return literal.val
    return np.asarray(literal.val, literal.aval.dtype)


def scan_arity(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def name_stack(eqn: JaxprEqn) -> Iterator[tuple[Any, bool]]:
    """Yields an equation's name stack, outermost first, as `(entry, is_transform)`.

    An entry is either a named scope or a transformation such as `jvp`.
    """
    # A transposed `jax.checkpoint` lists its enclosing scopes twice, so drop the duplicates.
    for entry in {id(entry): entry for entry in eqn.source_info.name_stack.stack}.values():
        yield entry, type(entry).__name__ == "Transform"


def expansion(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """For a high-level primitive such as `searchsorted`, a function of ordinary primitives."""
    if reduction := _EQUINOX_REDUCTIONS.get(eqn.primitive.name):
        return lambda x: [getattr(x, reduction)()]
    if eqn.primitive.name != "call_hi_primitive":
        return None
    return lambda *args: eqn.primitive.to_lojax(*args, **eqn.params)


def checkpoint_params(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """The `jaxpr`, `policy` and `prevent_cse` of a `jax.checkpoint`, under `jax_remat3` too."""
    return {"prevent_cse": True, **getattr(params.get("_prim"), "params", params)}


def primitive_name(eqn: JaxprEqn) -> str:
    """The primitive's name. For `jax.checkpoint` and `custom_jvp`, no flag changes it."""
    return _HIGH_LEVEL.get(type(eqn.params.get("_prim")).__name__, eqn.primitive.name)


def custom_jvp_parts(params: Mapping[str, Any]) -> tuple[Any, str, str]:
    """The jaxpr of a `custom_jvp` function, and the name and the file of its rule."""
    if call := params.get("_prim"):
        rule = inspect.unwrap(call.jvp_rule)
        code = getattr(rule, "__code__", None)
        return call.traced.jaxpr, getattr(rule, "__name__", ""), code.co_filename if code else ""
    info = params["jvp_jaxpr_fun"].debug_info
    return params["call_jaxpr"], info.func_name, info.func_src_info or ""


def checkpoint_barriers(jaxpr: Any, scope: str) -> set[int]:
    """Under `jax_remat3`, the ids of the barriers before recomputations, which have this scope."""

    def is_recomputed(eqn: JaxprEqn) -> bool:
        return any(entry.name == scope for entry, _ in name_stack(eqn))

    eqns = open_jaxpr(jaxpr)[0].eqns
    if not any(eqn.primitive.name == "optimization_barrier" for eqn in eqns):
        return set()
    found, read, precedes = set(), set[int](), False
    for eqn in reversed(eqns):  # Nested checkpoints give one barrier after another.
        is_barrier = eqn.primitive.name == "optimization_barrier" and not is_recomputed(eqn)
        if is_barrier and (precedes or not read.isdisjoint(map(id, eqn.outvars))):
            found.add(id(eqn))
        if precedes := id(eqn) in found or is_recomputed(eqn):
            read.update(map(id, eqn.invars))
    return found


def checkpoint_name(params: Mapping[str, Any]) -> str | None:
    """The name that an op gives its value, if it is a `checkpoint_name`."""
    return getattr(params.get("_prim"), "params", params).get("name")


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation has effects. A collective's use of a named axis does not count."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def named_axes(eqn: JaxprEqn) -> tuple[str, ...]:
    """The mesh axes of a collective or an `axis_index`. Other equations have none."""
    axes = eqn.params.get("axis_name", eqn.params.get("axes", ()))
    return tuple(a for a in (axes if isinstance(axes, tuple) else (axes,)) if isinstance(a, str))


def no_ambient_mesh() -> contextlib.AbstractContextManager[Any]:
    """A context that suspends the user's `jax.set_mesh`."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(None)


@contextlib.contextmanager
def right_now() -> Iterator[None]:
    """A context in which ops on concrete arrays run eagerly, ignoring any trace and any mesh."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def weakly_typed(x: jax.Array) -> jax.Array:
    """Returns `x` with a weak type, like that of a Python scalar."""
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def varying_axes(x: Any) -> frozenset[str]:
    """Inside a `shard_map` with `check_vma`, the axes along which `x` may differ by device."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def varying(x: Any, axes: Iterable[str]) -> Any:
    """Casts `x` so that its type varies along `axes` too."""
    missing = tuple(sorted({*axes} - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


# JAX tells these errors apart only by their messages.


def asks_for_mesh(error: Exception) -> bool:
    """Whether JAX raised `error` because a `PartitionSpec` was used without a mesh."""
    return "requires a non-empty mesh" in str(error)


def rejects_spec(error: Exception) -> bool:
    """Whether JAX raised `error` because a spec names an unknown axis, or one axis twice."""
    return any(text in str(error) for text in ("not found in mesh", "has duplicate entries"))


def missing_axis(error: Exception) -> str | None:
    """If `error` says that a sharding constraint names an axis that the mesh lacks, that axis."""
    found = re.search(r"Resource axis: (\S+) of", str(error))
    return found[1] if found else None


def unbound_axis(error: Exception) -> str | None:
    """If `error` says that a collective names an axis that nothing maps over, that axis."""
    found = re.search(r"unbound axis name: (.+?)(\.\s|\.?$)", str(error), re.IGNORECASE)
    return found[1] if found and isinstance(error, NameError) else None
