"""Resharding: changing a tensor from one layout to another.

Two `TensorDistAttr`s and a shape go in. Out comes the sequence of moves that sends the least data,
each of which can then run inside `shard_map`. In the moves' names, `r` is replicated, `s` sharded
and `p` partial, so `s_to_r` is an all-gather.

Files, in reading order:
    functions.py  `ReshardFunction`, and the moves that are at most one collective on one mesh
    routing.py    the moves that send whole shards to other devices, or to another mesh
    search.py     the registry, and the A* search for the cheapest sequence of moves
    query.py      `choose_reshard_func`, the search's public form
    lowering.py   runs one move on a device's shard
    shards.py     helpers for per-device code: padding, index arithmetic and all-reduces
"""
