"""Picks one option for each variable at the least total cost, as an integer program."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True)
class Problem:
    """Variables that each take one of a few options.

    Attributes:
        own: For each variable, the cost of each option. An infinite cost bans the option.
        pairs: For two variables (u, v), the matrix of costs by u's option and v's option.
    """

    own: list[np.ndarray]
    pairs: dict[tuple[int, int], np.ndarray]


def solve(problem: Problem) -> list[int]:
    """The option of each variable in the cheapest solution.

    Each option gets a 0/1 unknown, and those of one variable sum to 1. Each pair of options gets an
    unknown too. Those may be continuous: the rows and columns of a pair's matrix must sum to the
    options' unknowns, which forces them to 0 or 1.
    """
    from scipy import optimize, sparse

    if not problem.own:
        return []
    blocks = [*problem.own, *problem.pairs.values()]
    starts = np.cumsum([0, *(block.size for block in blocks)])
    columns = [starts[i] + np.arange(b.size).reshape(b.shape) for i, b in enumerate(blocks)]
    count, entries = len(problem.own), list[tuple[int, int, int]]()
    for row, options in enumerate(columns[:count]):
        entries += [(row, column, 1) for column in options]
    row = count
    for (u, v), pair in zip(problem.pairs, columns[count:], strict=True):
        for line, marginal in zip([*pair, *pair.T], [*columns[u], *columns[v]], strict=True):
            entries += [(row, marginal, -1), *((row, column, 1) for column in line)]
            row += 1
    rows, places, factors = np.array(entries).T
    matrix = sparse.csr_array((factors, (rows.astype(np.int32), places.astype(np.int32))))
    totals = (np.arange(row) < count).astype(float)
    costs = np.concatenate([block.ravel() for block in blocks])
    allowed = np.isfinite(costs)
    costs = np.where(allowed, costs, 0)
    found = optimize.milp(
        costs * 1e7 / (costs.max() or 1),  # The solver's tolerances are absolute.
        constraints=optimize.LinearConstraint(matrix, totals, totals),
        integrality=np.arange(len(costs)) < starts[count],
        bounds=optimize.Bounds(0, allowed),
        options={"mip_rel_gap": 0},
    )
    assert found.success, found.message
    return [int(found.x[options].argmax()) for options in columns[:count]]
