"""Replaces attention that is written as plain ops by a kernel that never holds all the scores.

A program comes in, before differentiation (`match.attentions`) or with its gradient already taken
(`match_backward.fuse_halves`). Each attention goes out as one forward op and, for its gradient,
one backward op: its two "halves". They run cuDNN, the TPU's splash kernel, or a portable kernel
in plain JAX.

Here a "mask" is any operand besides the queries, keys and values, so biases, scales and dropout
masks count too. Dimensions have letters as in `einsum`. The kernels use `t` for the queries, `s`
for the keys, `d` for the width of both, and `e` for that of the values.

All kernels keep the same statistics, so one's forward half can feed another's backward half. To
match attention in a `scan`, that and its backward `scan` are joined into one program, with the
masks that JAX moved out of them, and parted again.

In reading order:

- `match.py`: finds the forward ops, from the first matmul to the second. Start here.
- `softmax.py`: finds the softmax among them.
- `masks.py`: the dimensions' labels, and the ops on the scores as formulas of the masks.
- `forms.py`: runs a formula to learn its scale, and whether it is causal or a window.
- `kernel_choice.py`: picks the kernel for a device, and says why.
- `kernels.py`: the two halves as custom calls, and the `custom_vjp` that joins them.
- `blockwise.py`: the portable kernel.
- `libraries.py`: the calls of cuDNN and splash.
- `match_backward.py`: finds the backward ops too, in a step that has its gradient.
- `probe.py`: checks those against finite differences.
- `key_heads.py`: gives the halves their key heads before a model repeats them.
- `windows.py`: runs a half on a device's positions and its neighbour's last keys.
- `regrouping.py`: undoes reshapes of the heads, which would hide a match.
"""
