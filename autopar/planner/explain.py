"""Explains the search's outcome: why the other candidates lost, or why no candidate works."""

from collections.abc import Sequence

from autopar.cost.time import Estimate
from autopar.options.hardware import Hardware
from autopar.planner.analysis import Analysis
from autopar.planner.ranking import Candidate
from autopar.planner.space import Given
from autopar.report.plan import Plan, RunnerUp
from autopar.report.units import size_text

_REMEDIES = {
    "arguments": "more devices, or smaller weights and optimizer state",
    "gradients": "more devices",
    "activations": "more devices, or fewer or shorter examples",
    "temporaries": "more devices, or fewer or shorter examples",
}
_CAUSES = {"idle": "idle time", "dispatch": "time in dispatch"}


def runners_up(
    plans: Sequence[Plan],
    estimated: Sequence[Candidate],
    refused: Sequence[tuple[Candidate, Exception]],
    target: float,
) -> tuple[RunnerUp, ...]:
    """The candidates that lost, fastest first, each with its reason.

    Args:
        plans: The finalists' plans, starting with the chosen one. Duplicates are dropped.
        estimated: Candidates that were only estimated, and not planned in full.
        refused: Candidates whose planning raised an error.
        target: The most bytes per device that the search allows.
    """
    chosen, *others = dict.fromkeys(plans)
    found = [(plan.choice, plan.estimate) for plan in others]
    found += [(candidate.choice, candidate.estimate) for candidate in estimated]
    losers = [
        RunnerUp(choice, estimate, _reason(estimate, chosen.estimate, target, i >= len(others)))
        for i, (choice, estimate) in enumerate(found)
    ]
    losers += [RunnerUp(c.choice, c.estimate, f"refused: {error}") for c, error in refused]
    return tuple(sorted(losers, key=lambda loser: loser.estimate.seconds))


def _reason(own: Estimate, chosen: Estimate, target: float, is_rough: bool) -> str:
    """Why a candidate lost to the chosen one. `is_rough` means that it was only estimated."""
    slower = own.seconds / max(chosen.seconds, 1e-12) - 1
    rough = ", by a rough estimate" if is_rough else ""
    if own.peak_bytes > max(target, chosen.peak_bytes):
        return f"needs more than the {size_text(target)} that the search allows{rough}"
    if slower < 0.005:
        return "ranked lower before the finals" if is_rough else "about as fast"
    part = max(own.time, key=lambda part: own.time[part] - chosen.time[part])
    return f"{slower:.0%} slower, with more {_CAUSES.get(part, part)}{rough}"


def nothing_fits(
    least: Plan, limit: float, target: float, hardware: Hardware, analysis: Analysis
) -> str:
    """The error text for when even the leanest plan, `least`, needs too much memory."""
    memory = least.estimate.memory
    parts = ", ".join(f"{part} {size_text(nbytes)}" for part, nbytes in memory.items())
    is_given = least.strategy.auto.memory_limit
    source = "memory_limit" if is_given else f"the memory of {hardware.name}"
    largest = max(memory, key=memory.__getitem__)
    leaves, more = analysis.boundary.leaves, ""
    if any(not leaves[i].donated for i in analysis.boundary.aliases if i is not None):
        more += " Giving donate_argnums for the state would spare its second copy."
    if analysis.coupling and least.schedule.micro_batches == 1:
        more += (
            f" Micro-batches would change the numbers. {analysis.coupling} To average over them, "
            "give accumulate_steps and exact=False."
        )
    return (
        f"No plan fits in {source}, {limit:,.0f} bytes, of which the search uses {target:,.0f} to "
        f"allow for its errors. The least found is {least.peak_bytes:,} "
        f"bytes on a device ({parts}), under {least.choice}. What would help is "
        f"{_REMEDIES[largest]}, or leaving more of the strategy open.{more}"
    )


def nothing_possible(analysis: Analysis, given: Given) -> str:
    """The error text for when the user's settings leave no candidate at all."""
    mesh = given.mesh
    meshes = f"strategy on the mesh {mesh}" if mesh else f"mesh of {given.devices} devices"
    return (
        f"No {meshes} suits what was given and the batch of {analysis.examples} "
        "examples. The replicas times the micro-batches must divide the batch, and cuts or a "
        "schedule must be for a number of stages that divides the devices. Leave more open."
    )
