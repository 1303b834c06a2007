"""What users call. In: a function and its options. Out: a `Step`, or the function wrapped.

parallelize.py  `parallelize` and `Step`: start here
validate.py     checks the options against each other, and makes the `Request`
ahead_of_time.py  what `step.lower` gives
core.py         the cache of plans behind a `Step`, which the library's other parts use
annotations.py  `shard_tensor`, `reshard`, `name_struct` and `with_rule`
check.py        `check`, which compares a step with one device
build.py        `apply_build_strategy`
amp.py          `amp` and `with_loss_scaling`
"""
