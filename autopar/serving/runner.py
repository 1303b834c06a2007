"""Compiles a `Script` and runs it. Weights are placed once, so a call costs nothing for each."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from autopar.ir import primitives
from autopar.ir.program import Op, Value, is_key
from autopar.layout.attrs import on_mesh
from autopar.layout.dist_attr import OpDistAttr
from autopar.layout.mesh import merge_meshes
from autopar.resharding.routing import SAME_STATUS
from autopar.runtime.arrays import Placer, moved
from autopar.runtime.compile import compile_all
from autopar.runtime.dispatch import CompiledJit, throttled
from autopar.runtime.executable import JOIN, RUN, BufferType, Instruction, Script, Sizes
from autopar.runtime.shards import assemble, from_shards, is_local, put, shards_of, unshared
from autopar.runtime.transfers import Transfers


class Resident:
    """The arrays that stay on the devices. Scripts that lay one out alike share its memory."""

    def __init__(self) -> None:
        self._placed: dict[int, tuple[Any, jax.Array]] = {}

    def parts(self, source: Any, placer: Placer) -> Sequence[jax.Array]:
        _, array = self._placed.get(id(source), (source, source))
        if (parts := placer.split(array)) and id(source) not in self._placed:
            self._placed[id(source)] = source, placer.join(parts)
        return parts


class _Action(NamedTuple):
    run: Callable[..., Sequence[Any]]
    instruction: Instruction
    frees: Sequence[int]


class Runner:
    """A script at one set of sizes."""

    def __init__(self, script: Script, sizes: Sizes) -> None:
        self.script, self._sizes = script, sizes
        self.inputs, self.outputs = (
            [Placer([script.buffers[i].attr for i in parts]) for parts in side]
            for side in (script.arguments, script.results)
        )
        runs = [x for x in script.instructions if x.kind == RUN and self._runs_here(x)]
        self.executables = compile_all(runs, self._lower)
        last = {i: step for step in script.instructions for i in step.inputs}
        kept = {i for parts in script.results for i in parts}
        self._actions = [
            _Action(self._action(x), x, [i for i in x.inputs if last[i] is x and i not in kept])
            for x in script.instructions
        ]

    def bound(self, weights: Mapping[int, Any], resident: Resident) -> Callable[..., list[Any]]:
        """A function from the other leaves, in order, to the results."""
        script = self.script
        count = len(script.arguments) - len(script.constants)
        start: list[Any] = [None] * len(script.buffers)
        fixed = {**weights, **dict(enumerate(script.constants, count))}
        for leaf, source in fixed.items():
            parts = resident.parts(source, self.inputs[leaf])
            for i, part in zip(script.arguments[leaf], parts, strict=True):
                start[i] = part
        actions = []
        for action in self._actions:
            kind, inputs, *_ = action.instruction
            if kind != RUN and all(start[i] is not None for i in inputs):
                _perform([action._replace(frees=())], start)
            else:
                actions.append(action)
        others = [leaf for leaf in range(count) if leaf not in fixed]
        return functools.partial(self._call, start, actions, others)

    def _call(
        self, start: list[Any], actions: Sequence[_Action], leaves: Sequence[int], *given: Any
    ) -> list[jax.Array]:
        script, slots, used_up = self.script, start.copy(), list[jax.Array]()
        for leaf, array in zip(leaves, given, strict=True):
            placer = self.inputs[leaf]
            if leaf in self._donated and script.arguments[leaf]:
                used_up.append(array := placer.place(array))
            for i, part in zip(script.arguments[leaf], placer.split(array), strict=True):
                slots[i] = part
        _perform(actions, slots)
        for array in used_up:  # Its parts may be gone already, without its knowing.
            if not array.is_deleted():
                array.delete()
        found = zip(self.outputs, script.results, strict=True)
        results = [placer.join([slots[i] for i in parts]) for placer, parts in found]
        return [moved(x, True) if j in script.on_host else x for j, x in enumerate(results)]

    @functools.cached_property
    def _donated(self) -> set[int]:
        return set(self.script.donated)

    def _types(self, buffers: Sequence[int]) -> list[jax.ShapeDtypeStruct]:
        return [self.script.buffers[i].struct(self._sizes) for i in buffers]

    def _runs_here(self, run: Instruction) -> bool:
        return is_local(self.script.buffers[run.outputs[0]].attr.mesh)

    def _jitted(self, run: Instruction) -> Any:
        return self.script.jit(run, has_flag=True)

    def _lower(self, run: Instruction) -> jax.stages.Lowered:
        return self._jitted(run).lower(*self._types(run.inputs))

    def _action(self, instruction: Instruction) -> Callable[..., Sequence[Any]]:
        if instruction in self.executables:
            return throttled(CompiledJit(self._jitted(instruction), self.executables[instruction]))
        types = self._types(instruction.outputs)
        if instruction.kind == RUN:  # On the stage of another process, results have no shards here.
            return lambda *_: [assemble(like, []) for like in types]
        if instruction.kind == JOIN:
            return functools.partial(_join, types)
        ends = zip(instruction.inputs, instruction.outputs, strict=True)
        return _sender([(self.script.buffers[i], self.script.buffers[j]) for i, j in ends], types)


def _perform(actions: Sequence[_Action], slots: list[Any]) -> None:
    for run, (_, inputs, outputs, *_), frees in actions:
        for i, array in zip(outputs, run(*[slots[i] for i in inputs]), strict=False):
            slots[i] = array
        for i in frees:
            slots[i] = None


def _join(types: Sequence[jax.ShapeDtypeStruct], *arrays: jax.Array) -> list[jax.Array]:
    shards = shards_of(arrays)
    return [with_zeros(like, shards) for like in types]


def with_zeros(like: Any, shards: Mapping[Any, jax.Array]) -> jax.Array:
    """An array of the type of `like`, whose pieces are `shards`, and zeros on the other devices."""
    zeros = jnp.zeros if is_key(like.dtype) else np.zeros
    shape, missing = (
        like.sharding.shard_shape(like.shape),
        like.sharding.addressable_devices - {*shards},
    )
    # The copy is JAX's own memory. It could not update that of NumPy in place.
    added = {d: unshared(jax.device_put(zeros(shape, like.dtype), d)) for d in missing}
    return from_shards(like, {**shards, **added})


def _sender(
    ends: Sequence[tuple[BufferType, BufferType]], types: Sequence[Any]
) -> Callable[..., Sequence[Any]]:
    """Between like stages a send is a pipeline's transfer, which never blocks."""
    if any(
        a.attr != on_mesh(b.attr, a.attr.mesh) or a.attr.mesh.shape != b.attr.mesh.shape
        for a, b in ends
    ):
        return lambda *arrays: [
            put(unshared(x), like.sharding) for x, like in zip(arrays, types, strict=True)
        ]
    transfers = Transfers([_transfer(*pair) for pair in ends])

    def send(*arrays: jax.Array) -> list[jax.Array]:
        found = zip(transfers(*arrays), types, strict=True)
        return [assemble(like, []) if x is None else x for x, like in found]

    return send


def _transfer(source: BufferType, target: BufferType) -> Op:
    mesh = merge_meshes([source.attr.mesh, target.attr.mesh])
    value, dist = (
        Value(source.shape, source.dtype),
        OpDistAttr(mesh, (source.attr,), (target.attr,)),
    )
    return Op(primitives.TRANSFER, (value,), (value.like(),), {"func": SAME_STATUS}, dist_attr=dist)
