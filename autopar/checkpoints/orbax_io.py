"""Orbax's writer, set up for arrays that lie on the stage of a single process."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from autopar.layout.mesh import is_distributed


class _OnStage:
    """An array that Orbax does not see as a `jax.Array`.

    It refuses one that a process holds whole, taking it for that process's private copy. A stage's
    array is known to all processes, and the others just have no shard of it to write.
    """

    def __init__(self, array: jax.Array) -> None:
        self._array = array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._array, name)


class _StageArrays(ocp.type_handlers.ArrayHandler):
    async def serialize(self, values: Sequence[Any], infos: Any, args: Any = None) -> Any:
        values = [_OnStage(x) if is_distributed() and x.is_fully_addressable else x for x in values]
        return await super().serialize(values, infos, args)


def make_writer(timeout_seconds: int) -> ocp.AsyncCheckpointer:
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, _StageArrays()),
        (np.ndarray, ocp.type_handlers.NumpyHandler()),
        (str, ocp.type_handlers.StringHandler()),
    )
    options = ocp.AsyncOptions(timeout_seconds, create_directories_asynchronously=False)
    handler = ocp.PyTreeCheckpointHandler(type_handler_registry=registry)
    return ocp.AsyncCheckpointer(handler, async_options=options)
