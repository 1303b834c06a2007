"""Makes a dropless mixture of experts splittable, although it sorts all the batch's tokens.

In: a traced `Program` with `ragged_dot`s. Out: one without that sort, in which the experts' forward
and backward passes are each a custom call on the tokens in their own order. Its rows can be split
at will, since each device sorts its own. Under `ep`, it also sends them to their experts.
For that it declares an `Exchange`, runs its own collectives, and reports their bytes.

In reading order:

- `sorts.py`: shows that the step undoes the sort, and finds the values that are in sorted order.
- `indices.py`: tells by trial what an index that follows from the sort alone does.
- `calls.py`: the entry point. It gathers the ops between the ragged dots into custom calls.
- `labels.py`: finds the dimensions along which such a call may be sharded.
- `routing.py`: what the call runs on a device, with its rounds of all-to-alls.
"""
