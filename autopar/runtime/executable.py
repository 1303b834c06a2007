"""`Script`: a planned function as plain data, which is all that an artifact holds of a plan."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh
from autopar.runtime.arrays import sharding_of

RUN, SEND, JOIN = "run", "send", "join"
Sizes = Mapping[str, int]
"""The size of each dynamic dimension, by its name."""


class BufferType(NamedTuple):
    """The type of an array. A size that is text is symbolic."""

    shape: tuple[Any, ...]
    dtype: Any
    attr: TensorDistAttr

    def struct(self, sizes: Mapping[str, Any]) -> jax.ShapeDtypeStruct:
        shape = [sizes.get(size, size) for size in self.shape]
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding_of(self.attr))


class Instruction(NamedTuple):
    """Makes some buffers from others.

    `RUN` calls a function, whose first `donated` inputs give their memory to its first outputs.
    `SEND` copies each input to its output's devices. `JOIN` makes each output from the pieces that
    the inputs have on its devices, uncopied, with zeros where they have none.
    """

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    function: int = 0
    donated: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class Script:
    """Instructions over numbered buffers.

    Attributes:
        sizes: The bucket that it is for. A symbolic dimension is not among them.
        arguments: For each leaf and then each constant, its buffer on each stage that holds it.
        results: The same for the results.
        donated: The leaves that a call uses up.
        functions: Functions of whole arrays, which `jax.jit` can call.
        constants: The arrays that the user's function closes over.
        on_host: The results that move to the host's memory at the end.
    """

    sizes: Sizes
    buffers: Sequence[BufferType]
    arguments: Sequence[Sequence[int]]
    results: Sequence[Sequence[int]]
    donated: Sequence[int]
    instructions: Sequence[Instruction]
    functions: Sequence[Callable[..., Sequence[Any]]]
    constants: Sequence[Any]
    on_host: Sequence[int] = ()

    def jit(self, run: Instruction, has_flag: bool = False) -> Any:
        """The function of an instruction, with its layouts, and perhaps a flag to wait on."""
        ins, outs = (
            [sharding_of(self.buffers[i].attr) for i in side] for side in (run.inputs, run.outputs)
        )
        function = self.functions[run.function]

        def exported(*arrays: Any) -> list[Any]:
            return [*function(*arrays), *[np.True_] * has_flag]

        flag = sharding_of(TensorDistAttr(self.buffers[run.outputs[0]].attr.mesh, ()))
        return jax.jit(
            exported,
            in_shardings=ins,
            out_shardings=outs + [flag] * has_flag,
            donate_argnums=range(run.donated),
            keep_unused=True,
        )


def to_json(script: Script, mesh: ProcessMesh) -> dict[str, Any]:
    """All but its functions and constants. Devices are numbered by their places in `mesh`."""
    meshes = list(dict.fromkeys(buffer.attr.mesh for buffer in script.buffers))
    places = {device: i for i, device in enumerate(mesh.process_ids)}
    return {
        "sizes": dict(script.sizes),
        "meshes": [[m.dim_names, m.shape, [places[i] for i in m.process_ids]] for m in meshes],
        "buffers": [
            [shape, str(dtype), meshes.index(attr.mesh), attr.dims_mapping]
            for shape, dtype, attr in script.buffers
        ],
        **{key: getattr(script, key) for key in ("arguments", "results", "donated", "on_host")},
        "instructions": script.instructions,
    }


def from_json(
    data: Mapping[str, Any], mesh: ProcessMesh, functions: Sequence[Any], constants: Sequence[Any]
) -> Script:
    ids = np.array(mesh.process_ids)
    meshes = [ProcessMesh(ids[at].reshape(shape), names) for names, shape, at in data["meshes"]]
    buffers = [
        BufferType(tuple(shape), dtype_named(dtype), TensorDistAttr(meshes[i], dims))
        for shape, dtype, i, dims in data["buffers"]
    ]
    instructions = [Instruction(k, (*a,), (*b,), *rest) for k, a, b, *rest in data["instructions"]]
    ends = data["arguments"], data["results"], data["donated"]
    on_host = data.get("on_host", ())
    return Script(data["sizes"], buffers, *ends, instructions, functions, constants, on_host)


@functools.cache
def dtype_named(name: str) -> Any:
    """The dtype whose `str` is `name`."""
    if not name.startswith("key<"):
        return jnp.dtype(name)
    makers = (functools.partial(jax.random.key, 0, impl=impl) for impl in _GENERATORS)
    return next(d for d in (jax.eval_shape(make).dtype for make in makers) if str(d) == name)


_GENERATORS = ("threefry2x32", "rbg", "unsafe_rbg")
