"""`restore`: reads autopar's checkpoints and Orbax's own, whole or in part."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from autopar.checkpoints import folder as folders
from autopar.checkpoints import paths, store
from autopar.checkpoints.leaves import Leaves, as_saved, dotted, sharding_to_read, type_text
from autopar.checkpoints.paths import PathLike, Place
from autopar.errors import ArgumentError, CheckpointError
from autopar.ir import compat

# The files with which Orbax marks the folder of one tree, and that of a whole checkpoint.
_OF_TREE, _OF_CHECKPOINT = "_METADATA", "_CHECKPOINT_METADATA"


def restore(path: PathLike, like: Any = None, *, partial: bool = False) -> Any:
    """The tree that `save` or Orbax wrote, whatever mesh it was on then.

    Args:
        path: The checkpoint's folder, which may be in a `gs://` bucket.
        like: A tree of the same paths, shapes and dtypes, whose layouts the result gets. Its leaves
            may be `ShapeDtypeStruct`s. It is not changed: NNX objects come back as new ones.
            Without it, the result is dicts and lists of NumPy arrays.
        partial: Whether `like` may lack leaves of the checkpoint, which are then not read.
    """
    if partial and like is None:
        raise ArgumentError("partial=True needs like, the tree of the leaves to read.")
    folder = paths.as_place(path)
    store.wait_for_all()
    with _reading(folder):
        plain = _plain_orbax(folder)
    if plain is None:
        return read(*folders.find(folder), like, partial=partial)
    return _read(folder, [plain], None, like, partial)


def read(
    folder: Place,
    manifest: folders.Manifest,
    like: Any,
    before: Callable[[], None] | None = None,
    partial: bool = False,
) -> Any:
    """Reads a verified checkpoint. `before` runs once it is known to fit `like`."""
    return _read(folder, folders.trees_of(folder, manifest), manifest.leaves, like, partial, before)


def _read(
    folder: Place,
    places: Sequence[Place],
    types: Mapping[str, str] | None,
    like: Any,
    partial: bool,
    before: Callable[[], None] | None = None,
) -> Any:
    """`places` have Orbax trees of one structure, each with `None` for the others' leaves."""
    import orbax.checkpoint as ocp

    from autopar.checkpoints import orbax_io

    leaves = None if like is None else Leaves(like)
    wanted = dict(zip(leaves.types, leaves.values, strict=True)) if leaves else None

    def wish(keys: Any, stored: Any) -> Any:
        """Orbax's restore arguments for one leaf. A placeholder skips the leaf."""
        if wanted is not None and dotted(keys) not in wanted:
            return ocp.PLACEHOLDER
        if wanted and (sharding := sharding_to_read(wanted[dotted(keys)])):
            return ocp.ArrayRestoreArgs(sharding=sharding)
        is_text = isinstance(stored, ocp.metadata.StringMetadata)
        return ocp.RestoreArgs(restore_type=str if is_text else np.ndarray)

    if leaves and types is not None:
        leaves.require_types(types, folder, partial)
    if before:
        before()
    found = []
    with _reading(folder), compat.no_ambient_mesh():
        for place in places:
            handler = ocp.PyTreeCheckpointHandler()
            with contextlib.closing(handler), orbax_io.readable(place) as plain:
                stored = handler.metadata(plain).tree
                if leaves and types is None:
                    leaves.require_types(_types(stored), folder, partial, keys_as_data=True)
                wishes = jax.tree.map_with_path(wish, stored)
                args = ocp.args.PyTreeRestore(item=wishes, restore_args=wishes)
                found.append(handler.restore(plain, args=args))
    with compat.no_ambient_mesh():
        if leaves:
            pairs = (pair for tree in found for pair in jax.tree.leaves_with_path(tree))
            return leaves.rebuild({dotted(keys): leaf for keys, leaf in pairs})
    whole = jax.tree.map(_first, *found, is_leaf=lambda x: x is None)
    return as_saved(whole, types or {})


def _first(*leaves: Any) -> Any:
    return next((leaf for leaf in leaves if leaf is not None), None)


def _types(stored: Any) -> dict[str, str]:
    pairs = jax.tree.leaves_with_path(stored)
    return {dotted(keys): type_text(x) if hasattr(x, "dtype") else "str" for keys, x in pairs}


@contextlib.contextmanager
def _reading(folder: Place) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"The checkpoint {folder} cannot be read: {store.cause_of(error)}."
        ) from error


def _plain_orbax(folder: Place) -> Place | None:
    """The folder of the tree, if Orbax wrote this checkpoint without autopar.

    A manager's step, or any checkpoint with several items, has a subfolder for each.
    """
    found = paths.entries(folder)
    names = {path.name for path in found}
    if folders.MANIFEST in names or names.isdisjoint([_OF_TREE, _OF_CHECKPOINT]):
        return None
    if _OF_CHECKPOINT in names:
        about = json.loads((folder / _OF_CHECKPOINT).read_bytes())
        if about.get("custom_metadata") == folders.WRITER:  # Ours, with its manifest lost.
            return None
    import orbax.checkpoint as ocp
    from etils import epath

    whole = folder if _OF_CHECKPOINT in names else folder.parent
    if (whole / _OF_CHECKPOINT).exists() and not ocp.utils.is_checkpoint_finalized(
        epath.Path(whole)
    ):
        raise CheckpointError(f"Orbax did not finish saving {whole}. Use an earlier checkpoint.")
    trees = [folder] if _OF_TREE in names else [x for x in found if (x / _OF_TREE).exists()]
    if len(trees) > 1:
        items = ", ".join(tree.name for tree in trees)
        raise CheckpointError(f"{folder} has the trees {items}. Pass the folder of one.")
    return trees[0] if trees else None
