"""`jax.debug_nans` and `jax.debug_infs`, for a step's results.

What passes between jobs is not checked: padding and the start of a maximum are not finite.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from autopar.errors import NonFiniteError
from autopar.runtime.shards import to_host


def require_numbers(results: Sequence[jax.Array], paths: Sequence[Sequence[str]]) -> None:
    """Raises where `jax.jit` would, if one of those settings is on."""
    settings = {"nan": (jax.debug_nans, np.isnan), "inf": (jax.debug_infs, np.isinf)}
    for kind, (setting, test) in settings.items():
        for result, path in zip(results, paths, strict=False) if setting.value else ():
            if jnp.issubdtype(result.dtype, np.inexact) and test(to_host(result)).any():
                raise NonFiniteError(
                    f"invalid value ({kind}) encountered in {'.'.join(path)}. To find its line, "
                    f"run the function under jax.jit with jax.debug_{kind}s, at a size that fits."
                )
