"""Estimates the peak temporary memory of one XLA executable, by imitating XLA's scheduler."""

import dataclasses
from collections.abc import Sequence

from autopar.cost.fusion import stored_values
from autopar.cost.ops import inner_work, local_bytes
from autopar.ir import primitives
from autopar.ir.dataflow import ancestors
from autopar.ir.evaluate import signal_for
from autopar.ir.origin import Role
from autopar.ir.program import Op, Program, Value

MEMORY_PARTS = ("arguments", "gradients", "activations", "temporaries")
# The combined all-reduce is assumed to start this many kernels after the last matmul.
_ALL_REDUCE_DELAY = 3


@dataclasses.dataclass(eq=False)
class _Kernel:
    """A fusion or a library call.

    Attributes:
        reads: The kernels whose results it reads.
        nbytes: The size of its result on one device, or 0 if that is an output of the program.
        depth: The length of the longest chain of kernels that leads to it.
    """

    op: Op
    reads: frozenset["_Kernel"]
    nbytes: int
    depth: int = 0

    def __post_init__(self) -> None:
        self.set_depth(0)

    def set_depth(self, earliest: int) -> None:
        """Places the kernel after all that it reads, and no earlier than `earliest`."""
        self.depth = max([earliest, *(kernel.depth + 1 for kernel in self.reads)])


def temporary_bytes(program: Program, on_cpu: bool) -> int:
    """The peak bytes per device of a laid-out program, excluding its inputs and outputs.

    XLA:CPU runs each kernel as early as it can. Other backends keep to the program's order.
    """
    kernels = _kernels(program, on_cpu)
    steps = _breadth_first(program, kernels) if on_cpu else _in_order(kernels)
    live: set[_Kernel] = set()
    total = peak = 0
    for step in reversed(steps):
        for source in {source for kernel in step for source in kernel.reads}.difference(live, step):
            live.add(source)
            total += source.nbytes
        inner = (temporary_bytes(r, on_cpu) for kernel in step for r in kernel.op.regions)
        scratch = (inner_work(kernel.op).scratch for kernel in step)
        peak = max(peak, total + max([*inner, *scratch]))
        total -= sum(kernel.nbytes for kernel in live.intersection(step))
    return peak


def _kernels(program: Program, on_cpu: bool) -> list[_Kernel]:
    """Builds the graph of kernels: one per stored value, plus those for copies and fences."""
    stored, attrs, kernels = stored_values(program), program.attrs, list[_Kernel]()
    sources: dict[Value, frozenset[_Kernel]] = {}
    matmuls: list[frozenset[_Kernel]] = []

    def add(op: Op, reads: frozenset[_Kernel], value: Value | None) -> frozenset[_Kernel]:
        size = local_bytes(value, attrs[value]) if value and value in attrs else 0
        kernels.append(_Kernel(op, reads, size))
        return frozenset(kernels[-1:])

    for op in program.ops:
        parts = [sources.get(value, frozenset()) for value in op.inputs]
        if on_cpu and _copies_lhs(op):
            made = next(iter(parts[0]), None)
            is_fused = made is not None and made.op.name in primitives.CHEAP
            parts[0] = add(op, made.reads if made and is_fused else parts[0], op.inputs[0])
        if op.name == primitives.FENCE and (signal := signal_for(op, matmuls)):
            parts.append(add(op, signal, None))
        reads = frozenset().union(*parts)
        sources.update((v, add(op, reads, v) if v in stored else reads) for v in op.outputs)
        if primitives.has_matmul(op):
            matmuls.append(sources[op.outputs[0]])
    for kernel in frozenset().union(*(sources.get(value, ()) for value in program.outputs)):
        kernel.nbytes = 0
    return kernels


def _copies_lhs(op: Op) -> bool:
    """Whether XLA:CPU copies a matmul's lhs, as it does unless the last dimension is contracted."""
    if op.name != "dot_general":
        return False
    return op.inputs[0].ndim - 1 not in op.params["dimension_numbers"][0][0]


def _breadth_first(program: Program, kernels: Sequence[_Kernel]) -> list[list[_Kernel]]:
    """XLA:CPU's order, by depth, as a list of steps that each hold simultaneous kernels.

    The all-reduces that no matmul depends on are combined into one, shortly after the last matmul.
    """
    awaited = ancestors(program.ops, primitives.has_matmul)
    merged = {k for k in kernels if k.op not in awaited and _is_all_reduce(k.op)}
    last = _ALL_REDUCE_DELAY + max((k.depth for k in kernels if k.op in awaited), default=0)
    if merged:
        for kernel in kernels:
            kernel.set_depth(last if kernel in merged else 0)
    merged = {kernel for kernel in merged if kernel.depth == last}
    steps = [[kernel] for kernel in kernels if kernel not in merged]
    if merged:
        steps.append(list(merged))
    return sorted(steps, key=lambda step: step[0].depth)


def _is_all_reduce(op: Op) -> bool:
    return op.name == primitives.RESHARD and op.params["func"].kind == "all_reduce"


def _in_order(kernels: Sequence[_Kernel]) -> list[list[_Kernel]]:
    """Program order, except that optimizer kernels run as early as possible to free gradients.

    One that needs no gradient, as noise does not, runs just before its first reader.
    """
    position = {kernel: i for i, kernel in enumerate(kernels)}
    from_model = {kernel for kernel in kernels if kernel.op.role is not Role.OTHER}
    for kernel in kernels:
        if kernel not in from_model and (awaited := kernel.reads & from_model):
            position[kernel] = max(map(position.__getitem__, awaited))
            from_model.add(kernel)
    for kernel in reversed(kernels):
        for source in kernel.reads - from_model:
            position[source] = min(position[source], position[kernel])
    return [[kernel] for kernel in sorted(kernels, key=position.__getitem__)]
