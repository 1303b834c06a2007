"""A step at one set of argument types. In: a traced step. Out: something to call with arrays.

compiled.py  `CompiledStep`: lowers the step, places its arguments and runs its executor
init.py      `Step.init`, which creates the state in its layout
tune.py      `Step.tune` and `Step.profile`, which time plans on the devices
packing.py   `Step.pack` and `Step.packed`, for use inside `jax.jit`
"""
