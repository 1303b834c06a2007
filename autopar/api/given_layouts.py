"""The layouts that arguments bring with them: Flax's metadata, or where their data lies."""

import dataclasses
import sys
from typing import Any

import jax
from jax.sharding import NamedSharding

from autopar.layout.mesh import ProcessMesh
from autopar.layout.pin import Pin


def given_pin(leaf: Any, box: Any, ndim: int) -> Pin | None:
    """What an argument says of its own layout. `box` is the Flax variable around it, if any."""
    sharding = getattr(leaf, "sharding", None)
    sharding = sharding if isinstance(sharding, NamedSharding) else None
    lies_on = _own_mesh(sharding)
    spec = _metadata(box) or (sharding.spec if sharding else ())
    if len(spec) > ndim:  # Optimizer statistics of lower rank inherit their weight's metadata.
        spec = ()
    pin = Pin.of_spec(spec, ndim)
    if not pin.axes and not lies_on:
        return None
    return dataclasses.replace(pin, mesh=lies_on, is_open=not pin.axes)


def _own_mesh(sharding: NamedSharding | None) -> ProcessMesh | None:
    if sharding is None or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return None
    return ProcessMesh.from_jax(sharding.mesh) if sharding.device_set <= {*jax.devices()} else None


def _metadata(box: Any) -> Any:
    nnx, linen = (sys.modules.get(name) for name in ("flax.nnx", "flax.linen"))
    if nnx and isinstance(box, nnx.Variable):
        specs = jax.tree.leaves(nnx.get_partition_spec(box))
        return specs[0] if len(specs) == 1 else None
    if linen and isinstance(box, linen.LogicallyPartitioned):
        return linen.logical_to_mesh_axes(box.names, box.rules)
    return box.get_partition_spec() if linen and isinstance(box, linen.Partitioned) else None
