"""Groups the ops of a finished program into jobs, and orders them for the executors.

In: a `Program` whose ops all have a site and a layout, and a pipeline `Schedule`. Out: an
`Execution`, the flat list of job calls and transfers that make up one step, with the buffers that
each reads, writes and frees. A job is one segment's work on one micro-batch, or a stage's work
outside the loops, such as the optimizer's update.

In reading order:

- `scheduling.py`: chooses the schedule. Its `order_jobs` is the entry point.
- `programs.py`: groups ops into `JobProgram`s, each of which is compiled once.
- `execution.py`: unrolls the loops over micro-batches, in the schedule's order.
- `liveness.py`: finds when each buffer can be freed or donated.
- `memory.py`: predicts each stage's peak memory from an `Execution`.
- `split_backward.py`: earlier passes that split backward jobs in two, for zero-bubble schedules.
"""
