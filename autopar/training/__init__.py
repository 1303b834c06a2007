"""`Engine`: a training loop built on `parallelize`.

In come a loss function, an optax optimizer, a model and batches. Out come a `TrainState`, metrics,
and checkpoints from which a run resumes at the same position in the data.

One step:
    engine.py        `Engine`, the public methods
    state.py         `TrainState`, and how a model is split into it and joined again
    steps.py         the training and forward steps, written for one device
    runner.py        `EngineSteps`: parallelizes those steps, with the same layout of the weights

Many steps:
    loop.py          the loop of `fit`
    evaluation.py    the loops of `evaluate` and `predict`
    position.py      reads the data from a saved position, and tracks the position
    loader_state.py  a data loader's own state as JSON
    prefetch.py      checks batches, and reads them ahead in a thread
    run_folder.py    saves, prunes and resumes the checkpoints of a run
    run_lock.py      keeps a second run out of that folder
    facts.py         a step's frozen leaves and FLOPs, from its trace
    meter.py         times the steps, and makes a record of each
    logs.py          writes the records as JSON Lines and for TensorBoard
    finite.py        counts NaNs and infinities, so that bad weights are not saved
    stopping.py      turns SIGTERM and Ctrl-C into a stop after a whole step
    progress.py      the progress bar, or lines of a log
"""
