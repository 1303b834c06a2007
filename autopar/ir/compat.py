"""Everything that differs between the supported JAX releases, told apart by features."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not closed jaxprs are a type of their own."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def literal_data(literal: Any) -> Any:
    """A literal's value. One that was traced under a mesh would bring that mesh along."""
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
    """An equation's scopes and transformations, outermost first, and which are the latter."""
    # A transposed `jax.checkpoint` has the scopes around it twice.
    for entry in {id(entry): entry for entry in eqn.source_info.name_stack.stack}.values():
        yield entry, type(entry).__name__ == "Transform"


def expansion(eqn: JaxprEqn) -> Callable[..., Sequence[Any]] | None:
    """For a high-level primitive, such as `searchsorted`, the same in ordinary ones."""
    if eqn.primitive.name != "call_hi_primitive":
        return None
    return lambda *args: eqn.primitive.to_lojax(*args, **eqn.params)


def has_side_effects(eqn: JaxprEqn) -> bool:
    """Whether an equation does more than compute. A collective's use of its axis is no more."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def no_ambient_mesh() -> contextlib.AbstractContextManager[Any]:
    """Hides a `jax.set_mesh` of the user's."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return jax.set_mesh(None)


@contextlib.contextmanager
def right_now() -> Iterator[None]:
    """Ops on known arrays run at once within this, whatever is being traced, and on what mesh."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def weakly_typed(x: jax.Array) -> jax.Array:
    """`x` with the type that a Python scalar has."""
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


def varying_axes(x: Any) -> frozenset[str]:
    """Inside a `shard_map` that checks it, the axes along which devices may hold different `x`."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def varying(x: Any, axes: Iterable[str]) -> Any:
    """`x`, typed as varying along these axes too."""
    missing = tuple(sorted({*axes} - varying_axes(x)))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


# JAX tells these errors apart only by their messages.


def asks_for_mesh(error: Exception) -> bool:
    return "requires a non-empty mesh" in str(error)


def rejects_spec(error: Exception) -> bool:
    return any(text in str(error) for text in ("not found in mesh", "has duplicate entries"))


def missing_axis(error: Exception) -> str | None:
    """The axis that a sharding constraint names and its mesh lacks."""
    found = re.search(r"Resource axis: (\S+) of", str(error))
    return found[1] if found else None
