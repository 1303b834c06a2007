"""The planner: chooses the mesh, weight layouts and strategy that the user left open.

In: a `Request` and a `Tracer` for one call. Out: `CompiledStep`s, the chosen one first. The planner
works from shapes, and XLA compiles nothing. It estimates all candidates by formula, then runs
autopar's compiler passes on the best few (the finalists), and takes the fastest that fits.

1. Layouts. For each size of `tp`, an integer program picks the weights' splits. The answer becomes
   `shardings`, so the ordinary passes lay out the rest, and a saved choice needs no solver.
2. Estimates. Each op's cost is placed along the forward pass, so a segment's share is a difference
   of sums. A formula gives each candidate's time and memory, with the recomputation at which it
   just fits. The schedule simulator ranks the fastest eight, and the best of each schedule.
3. Finals. Up to four go through all the passes, or one for a large model, and only their figures
   decide. Where an estimate of memory proves wrong, those of similar candidates are corrected
   by the same factor.

    search.py         `plan_call`, the entry point, and the loop over finalists
    analysis.py       facts about the unsharded step that the other files share
    space.py          lists the candidates: meshes, FSDP stages, schedules, micro-batch counts
    weights.py        chooses which weight dimensions `tp` and `ep` shard
    tp_problem.py     states the choice for `tp` as a cost minimization
    solver.py         solves that as an integer program
    op_costs.py       each op's cost before sharding, and its position in the model
    segment_costs.py  those costs under given layouts and remat, summed by segment
    estimates.py      a candidate's step time and peak memory, from its segments' costs
    ranking.py        orders the candidates, and corrects their estimates from finished plans
    explain.py        the text that says why a candidate lost, or why none fits
"""
