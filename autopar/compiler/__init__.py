"""Turns a traced step into jobs, each of which one pipeline stage can compile and run.

In: a `TracedStep` from `tracing`, which is what one device would run. Out: a `Lowered`, whose
`Execution` lists the jobs and transfers in order. docs/architecture.md follows an MLP through it.

    passes.py        the order of the passes: start here
    context.py       what a pass reads and gives, and the loop that runs and verifies passes
    prepare.py       names the ops, and runs the user's own passes
    attention.py     fuses attention, and later picks its kernel
    experts/         a dropless layer's sort and ragged dots -> calls that can be split
    microbatch/      whole batch -> loops over micro-batches
    stages/          ops -> pipeline stages, with transfers between them
    remat/           what the backward pass keeps, and what it recomputes
    spmd/            sharding propagation, reshards, and lowering to one device's shards
    exchanges.py     tells the calls that move tokens or keys themselves along which axes
    tiling/          loops over tiles of very large values, such as logits
    offload.py       which activations go to the host
    update_order.py  the order of an offloaded optimizer's ops
    host_memory.py   what stays in the host's memory, and where it is fetched
    jobs/            ops -> compiled units, their order, buffer liveness and peak memory
    single_program/  the second backend: all the jobs as one `shard_map`
    driver.py        `lower_step`, the entry, which runs the passes again where it must
    predict.py       the time of a finished plan
    advice.py        how a step could have more micro-batches

The tour skips these passes, whose functions say more:

    select_updates       a cheap `cond` on offloaded state -> selects, to fetch each weight alone
    regroup              reorders matmuls, so that low-rank factors need no weight's gradient
    keep_activations     keeps a coupled step's first activations, if they fit
    unused_stacks        drops the residuals that a coupled step's scans need not stack
    *_accumulators       one accumulator for each gradient and stage, in float32 at least
    transpose_gradients  spares XLA:CPU a copy, since it transposes a matmul's first operand
                         unless that is summed along its last dimension
    split_backward*      puts off the weights' gradients where the schedule does
    collective_matmuls   cuts a forward collective along `tp` and its matmul into chunks
    buckets              joins gradients' collectives and small updates, if the strategy asks

After the passes, the driver moves FSDP's gathers before the loops, as far as memory is left.
"""
