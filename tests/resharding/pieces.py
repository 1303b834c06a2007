"""What each device holds under a layout, worked out in NumPy."""

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.layout.attrs import attr_of, entries_of, fits
from autopar.layout.placements import Partial, Split
from autopar.resharding.lowering import lower_move

REDUCE = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}


def regions(attr, shape):
    """For each device: where its real elements lie in the stacked pieces, and in the whole."""
    for device in np.ndindex(attr.mesh.shape):
        held = [_held(attr, shape, dim, device) for dim in range(len(shape))]
        yield (*device, *(slice(len(index)) for index in held)), np.ix_(*held)


def _held(attr, shape, dim, device):
    padded = attr.local_shape(shape)[dim] * attr.mesh.axis_size(*attr.dims_mapping[dim])
    index = np.arange(shape[dim])
    for entry, count, at in zip(entries_of(attr), attr.mesh.shape, device, strict=True):
        if isinstance(entry, Split) and entry.dim == dim and padded:
            owners = np.tile(np.arange(count).repeat(padded // entry.outer // count), entry.outer)
            index = index[owners[index] == at]
    return index


def scatter(whole, attr, rng):
    """The pieces of `whole`, stacked in the mesh's shape, with junk in their padding."""
    pieces = np.full(attr.mesh.shape + attr.local_shape(whole.shape), 77).astype(whole.dtype)
    for local, indices in regions(attr, whole.shape):
        pieces[local] = whole[indices]
    for axis, entry in enumerate(entries_of(attr)):
        if isinstance(entry, Partial):
            _make_terms(np.moveaxis(pieces, axis, 0), entry.reduce_type, rng)
    return pieces


def _make_terms(terms, kind, rng):
    """Changes equal `terms` in place, so that they differ and still reduce to the same."""
    if terms.dtype == bool:
        terms[:-1] = kind == "min"
        return
    offset = terms.dtype.type(rng.integers(1, 3))
    if kind in ("sum", "avg"):
        terms[1:] *= kind == "avg"
        terms[0] -= offset
        terms[-1] += offset
    else:
        terms[:-1] += -offset if kind == "max" else offset


def assert_holds(pieces, attr, whole):
    """Checks every device's piece, once the partial axes are reduced."""
    for axis, entry in enumerate(entries_of(attr)):
        if isinstance(entry, Partial):
            reduced = REDUCE[entry.reduce_type](pieces, axis, keepdims=True).astype(pieces.dtype)
            pieces = np.broadcast_to(reduced, pieces.shape)
    for local, indices in regions(attr, whole.shape):
        np.testing.assert_array_equal(pieces[local], whole[indices], err_msg=f"{attr} {local}")


def random_attr(rng, mesh, shape, kinds=("sum",), strided=True):
    while True:
        kind, covered, entries = rng.choice(kinds) if kinds else None, [1] * len(shape), {}
        for axis in rng.permutation(len(mesh.shape)):
            roll = rng.random()
            if roll < 0.6 and shape:
                dim = int(rng.integers(len(shape)))
                outer = covered[dim] * (int(rng.choice([1, 1, 2, 3])) if strided else 1)
                entries[axis], covered[dim] = Split(dim, outer), outer * mesh.shape[axis]
            elif roll < 0.8 and kind:
                entries[axis] = Partial(str(kind))
        attr = attr_of(mesh, len(shape), tuple(entries.get(i) for i in range(len(mesh.shape))))
        if fits(attr, shape):
            return attr


def run(pieces, src, dst, shape):
    """Resharding, move by move, on pieces that are stacked in their mesh's shape."""
    for move in ap.choose_reshard_func(src, dst, shape).moves:
        mesh = ap.merge_meshes([move.src.mesh, move.dst.mesh])
        position = {device: i for i, device in enumerate(mesh.process_ids)}
        rows = np.full((mesh.size, *move.src.local_shape(shape)), 55).astype(pieces.dtype)
        senders = [position[device] for device in move.src.mesh.process_ids]
        rows[senders] = pieces.reshape(len(senders), *rows.shape[1:])
        mapped = jax.shard_map(
            lambda x, move=move: lower_move(move, x[0], shape)[None],
            mesh=mesh.to_jax(),
            in_specs=P(mesh.dim_names),
            out_specs=P(mesh.dim_names),
            check_vma=False,
        )
        rows = np.asarray(jax.jit(mapped)(rows))[[position[d] for d in move.dst.mesh.process_ids]]
        pieces = rows.reshape(move.dst.mesh.shape + rows.shape[1:])
    return pieces
