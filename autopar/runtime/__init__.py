"""Runs lowered steps on the devices. In: an `Execution` and arrays. Out: arrays.

executable.py      the jobs as instructions over numbered buffers
runner.py          compiles those instructions, and dispatches them
compile.py         one job as a jitted `shard_map`, and JAX's cache on disk
compiler_options.py  the options that make XLA overlap traffic with compute
collective_order.py  keeps simulated devices from mixing up two collectives
tokens.py          the ops that make one collective wait for another
transfers.py       moves buffers between stages
single_program.py  the other executor, which runs the step as one `shard_map`
arrays.py          splits the user's arrays among stages, and joins them again
destinations.py    where results go after the jobs: `out_shardings`, their types, the whole mesh
exchange.py        moves arrays to any other shardings, from device to device
effects.py         fires a step's prints and checks, and reads and writes its refs
shards.py          builds arrays from shards without copies, across processes too
dispatch.py        bounds the calls that are queued on simulated devices
job_timer.py       times jobs, for profiles
debugging.py       `jax.debug_nans` and `jax.debug_infs`
devices.py         `simulate_devices`
processes.py       what several processes must agree on, and their shares of a batch
cluster.py         refuses the ways of starting a job that would go wrong
worker.py          the entry of a process that `autopar.launch` starts
calibrate.py       measures this machine's rates
"""
