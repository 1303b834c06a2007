"""The intermediate representation (IR): a jaxpr with its calls inlined, as an immutable `Program`.

`trace` turns a JAX function into a `Program`, each compiler pass turns one program into another,
and `evaluate` runs a program as JAX code again.

The data:
    program.py          `Program`, `Op` and `Value`: start here
    primitives.py       the names of autopar's own ops, and families of JAX primitives
    origin.py           where an op came from: forward or backward, layer, source line
    site.py             when and where an op runs: phase, stage and job
    boundary.py         what is known of a step's arguments and results
    stages.py           the stages' meshes, and which stages hold the user's arrays
    printing.py         a program as text
    verify.py           the invariants that every pass must keep

From JAX and back:
    trace.py            a function -> a `Program`
    inliner.py          each equation -> ops
    reader.py           the walk over a jaxpr's equations
    control_flow.py     `scan`, `while` and `cond` -> ops with regions
    refs.py             reads and writes of a `jax.Ref` -> pure ops
    effects.py          prints, callbacks and checks -> further results, for the host to fire
    struct_names.py     each op's path in the model, such as `/GPT/Block_3/`
    annotation.py       the primitive that carries a sharding constraint
    custom_call.py      the primitive that carries a function and its sharding rule
    evaluate.py         a `Program` -> JAX calls
    outlining.py        the same, with identical layers as calls of one function
    settings.py         JAX's configuration flags
    compat.py           what differs between JAX releases

Analyses:
    dataflow.py         use counts, dependents, ancestors, and the bytes that cross a cut
    kinds.py            which values are batch data, weights or gradients
    value_numbering.py  which values duplicate others
    repeats.py          which forward ops a loop repeats from an earlier one
    constants.py        running, while planning, what depends on no input
    folding.py          constant folding
    fingerprint.py      a hash of a program, and a key for an op

Edits:
    edit.py             `Builder`, `rewrite` and `prune`, on which most passes are built
    insertion_point.py  one edit at a time, for users' passes
    replace.py          replacing groups of ops that need not be adjacent
    reuse.py            sharing the results of passes among the plans of one search
    canonicalize.py     rewriting ops that would shard badly or run slowly
    lookups.py          a lookup that only repeats rows as a broadcast
    cudnn.py            cuDNN's attention as a custom call
    conds.py            taking a `cond` apart, and building one
    scans.py            taking a `scan` apart, and building one
    indexed_scans.py    a loop over `weights[i]` as a scan over the weights
    paired_scans.py     running a pass on a forward scan and its backward scan together
    rescans.py          reusing results where `jax.checkpoint` recomputes a whole scan
"""
