"""Pipeline partitioning: decides which stage runs each op, and adds transfers between stages.

In: a program whose ops are already in loops over micro-batches, the mesh, and the stage of each
segment. Out: a program in which every op has its stage and job (`op.site`), and a `Stages` with the
stages' meshes and the place of each argument and result. Shardings within a stage come later.

A segment is a consecutive part of the model, a cut is the boundary between two segments, and a
stage is the sub-mesh that runs one or more segments. `placement[segment]` is that stage:
`(0, 1, 0, 1)` interleaves four segments on two stages.

The files, in reading order:
    assign.py        the entry point, `assign_stages`; builds the staged program
    cuts.py          cuts each loop's forward and backward passes into segments
    cut_points.py    chooses the forward cuts that balance the work
    named_cuts.py    chooses the forward cuts from the user's layer names instead
    manual.py        takes the stages from the user's moves to sub-meshes instead
    backward.py      cuts the backward pass to match, and places recomputed ops
    placement.py     places the other ops, such as the optimizer's, and lists the transfers
    layer_scans.py   splits a `scan` over layers that a cut runs through
    layer_stacks.py  moves that scan's stacked weights and gradients to and from the stages
    conds.py         splits a `cond` around the optimizer, so each stage updates its own weights
"""
