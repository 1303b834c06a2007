"""`load_exported`."""

from collections.abc import Sequence
from typing import Any

from autopar.checkpoints.paths import PathLike
from autopar.serving.artifact import Artifact
from autopar.serving.loaded import FUNCTION, LoadedFunction
from autopar.serving.stored_generator import load_generator


def load_exported(
    path: PathLike, *, devices: Sequence[Any] | None = None, verify: bool = True
) -> Any:
    """What `export` saved: a callable that takes the function's arguments, or a `Generator`.

    It needs none of the model's code. Each device reads only its own shards of the weights.

    Args:
        path: The artifact's folder.
        devices: As many of `jax.devices()` as the exported mesh has, in its order. The default is
            the first ones.
        verify: `False` skips the weights' checksums, which take one more reading of their files.
    """
    artifact = Artifact(path, devices, verify)
    is_function = artifact.manifest["kind"] == FUNCTION
    return LoadedFunction(artifact) if is_function else load_generator(artifact)
