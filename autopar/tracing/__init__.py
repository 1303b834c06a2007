"""Traces the user's function into autopar's IR, as one device would run it.

In: a `Request` (the function, mesh and options) and a `Call` (the arguments). Out: a `TracedStep`,
which has the program, what is known about each input and output, and how to rebuild the result.

    request.py    `Request`: what the user gave `parallelize`
    jit_options.py  the options that it shares with `jax.jit`
    signature.py  names the arguments, and says which are static, donated or the batch
    call.py       `Call`: one call's arguments as flat arrays, and its cache key
    trees.py      flattens and rebuilds pytrees, including Flax NNX objects
    step.py       `trace_step`, the entry point, which uses the files below
    function.py   runs the function under JAX's tracing
    types.py      the types to trace at: memory spaces, explicit shardings and refs
    batch.py      counts the micro-batches, and shards the batch
    shardings.py  finds the sharding constraint that the user gave each argument
    aliasing.py   guesses which output is the new value of which input
"""
