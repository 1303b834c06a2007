"""Checks the traced single program for collectives that some devices would never reach."""

from collections.abc import Collection
from typing import Any, NoReturn

from jax.extend.core import jaxprs_in_params

from autopar.errors import ProgramError
from autopar.ir import compat
from autopar.ir.evaluate import REPLICATED_COND
from autopar.ir.origin import Origin


def verify_branches(jaxpr: Any, choosing: Collection[str], in_branch: bool = False) -> None:
    """Raises `ProgramError` if a branch that only some ranks take holds an unsafe collective.

    A `ppermute` waits for every device of the program, so in such a branch it hangs or gives wrong
    values. A collective without `axis_index_groups` over one of the `choosing` axes, whose index
    picks the branch, is unsafe too. The user's own `cond`s do not count as such branches, since all
    devices that run one take the same side.
    """
    for eqn in compat.open_jaxpr(jaxpr)[0].eqns:
        name, axes = eqn.primitive.name, compat.named_axes(eqn)
        crosses = any(axis in choosing for axis in axes)
        spans_axes = name != "axis_index" and not eqn.params.get("axis_index_groups")
        if in_branch and (name == "ppermute" or (crosses and spans_axes)):
            refuse_in_branch(Origin(tracebacks=(eqn.source_info.traceback,)).source, name, axes)
        for inner in jaxprs_in_params(eqn.params):
            scopes = [entry.name for entry, _ in compat.name_stack(eqn)]
            diverges = name == "cond" and scopes[-1:] != [REPLICATED_COND]
            verify_branches(inner, choosing, in_branch or diverges)


def refuse_in_branch(source: str, name: str, axes: Any) -> NoReturn:
    """Raises the error for the collective `name` over `axes`, at the user's line `source`."""
    raise ProgramError(
        f"{source}: {name} along {axes} would run in a branch of the single program, where it is "
        'not safe. Use executor="jobs".'
    )
