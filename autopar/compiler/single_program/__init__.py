"""The single-program backend: a whole pipelined step as one `shard_map` over the whole mesh.

In: an `Execution` (the jobs and transfers of a step, in order) and the mesh. Out: a
`SingleProgram`, which is plain data and needs no devices, and `Body`, the per-device function that
`runtime/single_program.py` compiles. The other backend compiles and launches each job separately.

All devices run the same code, so each picks its own job with `lax.switch`, and transfers become
`ppermute`s between the switches. The terms:
    rank     the devices that take the same branches: a slice along `pp`, or else one device
    slot     an array of the program, which holds a different value on each rank
    branch   a job's program, with the slots that it reads and writes
    tick     one iteration of the `scan` that runs a loop over micro-batches
    ring     a slot with a leading dimension, for a value's micro-batches that are in flight
    channel  a permute from one slot to another, which carries one or more transfers

A tick holds either one job or one of each kind, whichever the estimated costs favour. Slots are
numbered in the order of their first use, so identical stages get equal branches, traced once.

The files, in reading order:
    slots.py          slots and branches, and how identical stages come to share them
    arguments.py      packs the step's arguments and results into slots
    program.py        `SingleProgram`: the step as a list of switches, channels and loops
    tick_table.py     turns a loop's schedule into a table of what each rank does in each tick
    lower.py          `Body`: runs all that with JAX operations, inside `shard_map`
    device_groups.py  collectives for stages that are not slices along `pp`
    verify.py         checks the traced jaxpr for collectives that would hang in a branch
"""
