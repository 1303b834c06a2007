"""`choose_reshard_func`: the search, as users call it."""

import dataclasses
import math

from autopar.errors import ArgumentError, LayoutError
from autopar.layout.attrs import fits, spans_of
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.placements import Shape
from autopar.resharding.search import Move, find_moves


@dataclasses.dataclass(frozen=True)
class Reshard:
    """The cheapest composition of reshard functions between two layouts.

    Attributes:
        moves: Each with its `func`, and the `src` and `dst` layouts around it.
        shape: The whole shape for which they are the cheapest.
    """

    moves: tuple[Move, ...]
    shape: Shape

    @property
    def name(self) -> str:
        """Such as `p_to_s + same_status + s_to_r`, or `identity`."""
        return " + ".join(move.func.name for move in self.moves) or "identity"

    @property
    def sent(self) -> float:
        """The elements that all the devices send together."""
        return sum(move.sent(self.shape) * move.src.mesh.size for move in self.moves)

    def __repr__(self) -> str:
        return f"Reshard({self.name})"


def choose_reshard_func(
    src: TensorDistAttr, dst: TensorDistAttr, shape: Shape | None = None
) -> Reshard:
    """The moves from `src` to `dst` that send the least. By default, every size divides.

    >>> from autopar import make_mesh
    >>> mesh = make_mesh(x=4)
    >>> choose_reshard_func(TensorDistAttr(mesh, [None], ["x"]), TensorDistAttr(mesh, ["x"]))
    Reshard(p_to_s)
    """
    for attr in (src, dst):
        if not isinstance(attr, TensorDistAttr):
            raise ArgumentError(f"choose_reshard_func takes two TensorDistAttrs, but got {attr!r}.")
    if shape is None:
        spans = (span for a in (src, dst) for d in range(a.ndim) for span in spans_of(a, d))
        shape = (math.lcm(src.mesh.size, dst.mesh.size, *map(math.prod, spans)),) * src.ndim
    shape = tuple(shape)
    if not (src.ndim == dst.ndim == len(shape) and fits(src, shape) and fits(dst, shape)):
        raise LayoutError(
            f"No reshard functions lead from {src!r} to {dst!r}: a tensor of shape {shape} cannot "
            "have both layouts."
        )
    return Reshard(find_moves(src, dst, shape), shape)
