"""Checks a finished jaxpr for collectives that not all of their devices would reach."""

from typing import Any

from jax.extend.core import jaxprs_in_params

from autopar.errors import ProgramError
from autopar.ir import compat
from autopar.ir.origin import Origin


def verify_branches(jaxpr: Any, axis: str, in_branch: bool = False) -> None:
    """Raises if a branch holds a permute, or a collective along `axis`, which chooses branches.

    A permute waits for every device of the program. In a branch it hangs, or gives wrong values.
    """
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        name, axes = eqn.primitive.name, eqn.params.get("axis_name", eqn.params.get("axes", ()))
        crosses = name != "axis_index" and axis in (axes if isinstance(axes, tuple) else (axes,))
        if in_branch and (name == "ppermute" or crosses):
            raise ProgramError(
                f"{Origin(tracebacks=(eqn.source_info.traceback,)).source}: {name} along {axes} "
                "would run in a branch of the single program, where it is not safe. Use "
                'executor="jobs".'
            )
        for inner in jaxprs_in_params(eqn.params):
            verify_branches(inner, axis, in_branch or name == "cond")
