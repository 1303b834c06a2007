"""The types at which a step is traced: as `jax.jit` would see its arguments, or plainer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from autopar.ir.program import Value
from autopar.layout.constraint import Constraint
from autopar.layout.dist_attr import spec_of
from autopar.layout.mesh import ProcessMesh, as_jax_mesh
from autopar.tracing.call import Call


class Typing(NamedTuple):
    """One way to trace a call.

    Attributes:
        ambient: The mesh that the function sees.
        types: JAX's type for each leaf.
        is_on_host: Whether those say which leaves are in the host's memory.
    """

    ambient: AbstractMesh | None
    types: list[Any]
    is_on_host: bool


def typings(
    call: Call, values: Sequence[Value], mesh: ProcessMesh, asked: Sequence[Any]
) -> Iterator[Typing]:
    """The ways to try, in order. `asked` has each leaf's entry of `in_shardings`, or is empty.

    A function may mix host and device arrays, or leave explicit shardings ambiguous. `jax.jit`
    refuses that, but autopar has no need to.
    """
    ambient = jax.sharding.get_abstract_mesh()
    typed = _explicit_mesh(call, mesh)
    for explicit in (typed, None) if typed else (None,):
        own = None if ambient.empty else ambient if explicit else auto_mesh(ambient.shape)
        for is_on_host in (True, False) if call.on_host else (False,):
            on_host = call.on_host if is_on_host else ()
            types = [
                _type(call, i, x, explicit, i in on_host, asked and asked[i])
                for i, x in enumerate(values)
            ]
            yield Typing(own, types, is_on_host)


def auto_mesh(sizes: Mapping[str, int]) -> AbstractMesh:
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def typed_mesh(call: Call, mesh: ProcessMesh) -> Any:
    """The script's own mesh with explicit axes, if it has one: the ambient one, or its arrays'.

    Arrays that lie on stages have the axes of `mesh`, with smaller sizes.
    """
    if not (ambient := jax.sharding.get_abstract_mesh()).empty:
        concrete = jax.sharding.get_mesh()
        return (ambient if concrete.empty else concrete) if ambient.explicit_axes else None
    shardings = (getattr(leaf, "sharding", None) for leaf in call.leaves)
    meshes = {x.mesh for x in shardings if isinstance(x, NamedSharding) and x.mesh.explicit_axes}
    found = max(meshes, key=lambda own: (own.size, len(own.explicit_axes)), default=None)
    if found is not None and found.axis_names == mesh.dim_names and found.size < mesh.size:
        return as_jax_mesh(mesh).update(axis_types=found.axis_types)
    return found


def _explicit_mesh(call: Call, mesh: ProcessMesh) -> AbstractMesh | None:
    found = typed_mesh(call, mesh)
    return None if found is None else found.abstract_mesh


def _type(
    call: Call, i: int, value: Value, mesh: AbstractMesh | None, is_on_host: bool, asked: Any
) -> Any:
    aval = jax.typeof(value.struct())
    if is_on_host:
        aval = aval.update(memory_space=jax.memory.Space.Host)
    given = asked or getattr(call.leaves[i], "sharding", None)
    if mesh and isinstance(given, NamedSharding) and given.mesh.axis_names == mesh.axis_names:
        axes = [axis for axis in given.mesh.explicit_axes if axis in mesh.explicit_axes]
        spec: PartitionSpec = spec_of(
            Constraint.of_spec(given.spec, value.ndim).only(axes).dims_mapping
        )
        spec = spec.update(unreduced=given.spec.unreduced, reduced=given.spec.reduced)
        aval = aval.update(sharding=NamedSharding(mesh, spec))
    return jax.ref.AbstractRef(aval) if i in call.refs else aval
