"""Tiling: runs the ops around a very large value in a loop, so that it never exists whole.

The usual case is a language model's logits, of shape `[tokens, vocabulary]`. The output matmul, the
loss and their gradients can run on a few hundred tokens at a time. Such a slice is a tile, and the
index that is sliced (here, tokens) is the tiled index.

In: a laid-out program (see `spmd`), so that sizes are those of one device's shards. Out: a laid-out
program in which some groups of ops are replaced by `scan`s over tiles. The entry point is
`select.tile_large_values`.

From a very large value and one of its indices, a group of ops grows by the factor rules. Its
results are joined or summed over the tiles, and an op that needs a finished sum starts a further
loop. Of the indices that save nearly the most, the one that recomputes least is taken.

The files, in reading order:

- dims.py: whether one op can run on tiles, and where each of its tensors has the tiled index.
- groups.py: collects the ops around a large value, and divides them into loops.
- local_ops.py: the JAX functions that slice tiles out and put results together.
- scans.py: builds the `scan`s for one loop.
- select.py: compares the candidate tilings, chooses tile sizes and applies the best.
"""
