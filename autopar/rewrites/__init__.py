"""Rewrites of a traced function: the build strategy's fusions, and mixed precision.

A jaxpr and its arguments come in, and the function's results go out. The jaxpr is read as a
`Program`, rewritten, and run again under the caller's trace, so JAX can still differentiate it.
A pass takes a `Uses` and yields `Replacement`s, and each that is made is reported as a `Rewrite`.
The compiler also calls `attention/`, `buckets`, `flat_updates` and `low_rank` on its own programs.

In reading order:

- `build.py`: the order of the passes, and the report. Start here.
- `read.py`: jaxpr to `Program`, with custom derivatives and control flow left whole.
- `replay.py`: runs such a program again, and builds fused ops.
- `uses.py`: who reads each value, and which values are known numbers.
- `patterns.py`: a small pattern matcher.
- `layer_patterns.py`: the patterns of activations and norms.
- `dense.py`: fusions of matmuls, activations, residual norms and elementwise chains.
- `convolutions.py`: fusions of convolutions and batch norms.
- `sync_batch_norm.py`: batch statistics over all the devices of a `shard_map` axis.
- `formula.py`: elementwise ops as data, which can run at any shape.
- `buckets.py`: several small gradients in one collective.
- `flat_updates.py`: the optimizer updates of small leaves in one flat buffer.
- `attention/`: attention as one kernel that never holds all the scores.
- `low_rank.py`: the gradients of low-rank factors, without that of the weight they add to.
- `amp.py`: mixed precision. It uses `read` and `replay`, but no patterns.
"""
