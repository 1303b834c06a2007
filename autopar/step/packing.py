"""The single program over whole-mesh arrays, which `jax.jit` and `lax.scan` can take."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

from autopar.compiler.single_program.arguments import SlotArray
from autopar.errors import ArgumentError
from autopar.ir.inliner import is_on_host
from autopar.layout.dist_attr import TensorDistAttr
from autopar.runtime.arrays import Placer, moved, sharding_of, stand_in
from autopar.runtime.shards import assemble
from autopar.runtime.single_program import SingleProgramExecutor
from autopar.step.compiled import CompiledStep


class Label(NamedTuple):
    """What an array is, and where its parts are. It is the same for one that replaces it.

    Attributes:
        parts: The layout of each stage's part, and the name of its slot.
        owned: The names of the slots that this array's place in the tree holds.
        is_on_host: Whether unpacking moves it to the host's memory. Slots are on the devices.
    """

    shape: tuple[int, ...]
    dtype: Any
    parts: tuple[tuple[TensorDistAttr, Hashable], ...]
    owned: tuple[Hashable, ...]
    is_on_host: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Packed:
    """Stands for an array that only some stages hold. The first in a slot has the slot's array."""

    slots: tuple[Any, ...]
    label: Label = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        return f"Packed({self.label.dtype}{list(self.label.shape)})"


def is_packed(node: Any) -> bool:
    return isinstance(node, Packed)


def type_of(leaf: Any) -> Any:
    """The type of a packed argument, from which its plan is found."""
    if isinstance(leaf, Packed):
        like = jax.ShapeDtypeStruct(leaf.label.shape, leaf.label.dtype)
        return stand_in(like, leaf.label.is_on_host)
    if isinstance(leaf, jax.core.Tracer):
        aval = jax.typeof(leaf)
        like = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        return stand_in(like, is_on_host(aval))
    return leaf


class Packer:
    """Converts between the user's arrays and the slots of one planned single program."""

    def __init__(self, planned: CompiledStep) -> None:
        planned.lowered.step.require_pure("the packed step")
        executor = planned.executor
        assert isinstance(executor, SingleProgramExecutor)
        self._planned, self._executor, ports = planned, executor, executor.slot_arrays
        self._names = {port.slot: port.slot for port in (*ports.inputs, *ports.outputs)}
        self._names |= {new: old for old, new in ports.successors.items()}
        execution = executor.program.execution
        self._attrs = execution.program.attrs
        boundary = execution.boundary
        self._input_labels = self._labels(ports.inputs, [x.is_on_host for x in boundary.leaves])
        self._output_labels = self._labels(
            ports.outputs, [j in boundary.on_host for j in range(len(execution.results))]
        )
        planned.warn_of_host_memory("The packed step")

    def pack(self, leaves: Sequence[Any]) -> list[Any]:
        parts, ports = (
            self._planned.split(self._planned.place(leaves)),
            self._executor.slot_arrays.inputs,
        )
        arrays = {port.slot: self._executor.pack(i, parts) for i, port in enumerate(ports)}
        given = zip(leaves, self._input_labels, strict=False)
        return [_wrapped(label, arrays) if label else leaf for leaf, label in given]

    def run(self, leaves: Sequence[Any], paths: Sequence[str]) -> Any:
        """The packed result, from packed arguments."""
        arrays: dict[Hashable, Any] = {}
        for leaf, label, path in zip(leaves, self._input_labels, paths, strict=False):
            if label and isinstance(leaf, Packed) and leaf.label == label:
                arrays.update(zip(label.owned, leaf.slots, strict=True))
            elif label and not isinstance(leaf, Packed) and _is_plain(label):
                arrays[label.owned[0]] = leaf
            elif label:
                raise ArgumentError(
                    f"{path} is not packed for this step and these shapes. Pass what step.pack "
                    "or step.packed returned."
                )
        ports, executor = self._executor.slot_arrays, self._executor
        inputs = [
            arrays[p.slot] if p.slot in arrays else self._closure[p.slot] for p in ports.inputs
        ]
        outputs = zip(ports.outputs, executor.traceable(*inputs), strict=True)
        arrays = {self._names[port.slot]: array for port, array in outputs}
        found = [_wrapped(label, arrays) for label in self._output_labels if label]
        return self._planned.result.structure.build(found)[0][0]

    @functools.cached_property
    def _closure(self) -> dict[Hashable, jax.Array]:
        """The slots of the arrays that the step closes over."""
        with jax.ensure_compile_time_eval():
            own = self._planned.closure_parts
            count = len(self._input_labels) - len(own)
            parts = [*[()] * count, *own]
            ports, pack = enumerate(self._executor.slot_arrays.inputs), self._executor.pack
            return {p.slot: pack(i, parts) for i, p in ports if p.members[0].leaf >= count}

    def _labels(self, ports: Sequence[SlotArray], on_host: Sequence[bool]) -> list[Label | None]:
        found: list[list[tuple[int, Any, SlotArray]]] = [[] for _ in on_host]
        for port in ports:
            for leaf, part, value in port.members:
                found[leaf].append((part, value, port))
        return [
            self._label(sorted(parts, key=lambda p: p[0]), is_on_host) if parts else None
            for parts, is_on_host in zip(found, on_host, strict=True)
        ]

    def _label(self, parts: Sequence[tuple[int, Any, SlotArray]], is_on_host: bool) -> Label:
        def is_first(value: Any, port: SlotArray) -> bool:
            """Results come in another order than arguments, but their devices do not."""
            first = min(port.members, key=lambda m: self._attrs[m.value].mesh.process_ids)
            return value is first.value

        names = [self._names[port.slot] for _, _, port in parts]
        owned = [name for name, (_, v, port) in zip(names, parts, strict=True) if is_first(v, port)]
        attrs, (_, value, port) = [self._attrs[v] for _, v, _ in parts], parts[0]
        is_plain = port.whole is not None and len(set(names)) == 1 and not is_on_host
        described = () if is_plain else tuple(zip(attrs, names, strict=True))
        return Label(value.shape, value.dtype, described, tuple(owned), is_on_host)


def _is_plain(label: Label) -> bool:
    """An array that all the stages hold needs no packing."""
    return not label.parts


def _wrapped(label: Label, arrays: Any) -> Any:
    slots = tuple(arrays[name] for name in label.owned)
    return slots[0] if _is_plain(label) else Packed(slots, label)


def unpack(tree: Any) -> Any:
    """See `Step.unpack`."""
    found, treedef = jax.tree.flatten_with_path(tree, is_leaf=is_packed)
    slots = collections.defaultdict(list)
    for _, leaf in found:
        if is_packed(leaf):
            for name, array in zip(leaf.label.owned, leaf.slots, strict=True):
                slots[name].append(array)
    leaves = [_unpacked(x, path, slots) if is_packed(x) else x for path, x in found]
    return jax.tree.unflatten(treedef, leaves)


def _unpacked(leaf: Packed, path: Any, slots: dict[Hashable, list[Any]]) -> jax.Array:
    label, parts = leaf.label, []
    for attr, name in label.parts:
        array, *others = slots[name] or [None]
        if isinstance(array, jax.core.Tracer):
            raise ArgumentError("step.unpack cannot run under jax.jit. Return the packed arrays.")
        sharding = sharding_of(attr)
        like = jax.ShapeDtypeStruct(label.shape, label.dtype, sharding=sharding)
        shard_shape = sharding.shard_shape(label.shape)
        if array is None or others or array.sharding.shard_shape(array.shape) != shard_shape:
            raise ArgumentError(
                f"The tree does not hold exactly one slot for {jax.tree_util.keystr(path)}. Unpack "
                "a whole argument or result of one call, as step.pack or step.packed gave it."
            )
        parts.append(assemble(like, [array]))
    if label.is_on_host:
        parts = [moved(part, is_on_host=True) for part in parts]
    return Placer([attr for attr, _ in label.parts], label.is_on_host).join(parts)
