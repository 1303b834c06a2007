"""Wraps the ops of `jax.nn.dot_product_attention(implementation="cudnn")` as custom calls.

A custom call labels its dimensions, so it can be sharded. The labels here are: `b` batch, `head`
key/value head, `group` query head within one `head`, `t` query position, `s` key position, `d`
query/key width and `e` value width.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from autopar.ir.custom_call import CustomCall, Work, custom_call_p
from autopar.ir.edit import Builder
from autopar.ir.program import Op, Value

FORWARD, BACKWARD = "dot_product_attention_fwd_wrapper", "dot_product_attention_bwd_wrapper"
# Operand positions. After the queries, keys and values come a bias, two sequence lengths, two
# offsets and two page tables.
_BIAS, _OFFSETS, _OPERANDS = 3, 6, 10
_HEADS_FIRST = 1  # The value of the `layout` param that means BNTH.


@dataclasses.dataclass(frozen=True)
class _CudnnCall:
    """Binds the cuDNN primitive on arrays whose heads are two dimensions, `head` and `group`."""

    is_plain_data = True

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    operands: tuple[tuple[str, ...], ...]
    results: tuple[tuple[str, ...], ...]

    def __call__(self, *arrays: Any) -> list[Any]:
        merged = [_merge_heads(x, labels) for x, labels in zip(arrays, self.operands, strict=True)]
        results = self.primitive.bind(*merged, **dict(self.params))
        groups = arrays[0].shape[self.operands[0].index("group")]
        pairs = zip(results, self.results, strict=True)
        return [_split_heads(x, labels, groups) for x, labels in pairs]

    def work(self, sizes: Mapping[str, int], whole: Mapping[str, int]) -> Work:
        """The share of the scores that a sliding window or a causal mask leaves to compute."""
        params = dict(self.params)
        reach = min((params["sliding_window_length"] or sizes["s"]) / sizes["s"], 1)
        return Work(reach - reach**2 / 2 if "CAUSAL" in params["mask_type"].name else reach)


def _merge_heads(x: Any, labels: Sequence[str]) -> Any:
    """Merges the `head` and `group` dimensions into one, if `x` has both."""
    at = labels.index("head") if "group" in labels else None
    return x if at is None else jax.lax.collapse(x, at, at + 2)


def _split_heads(x: Any, labels: Sequence[str], groups: int) -> Any:
    """Undoes `_merge_heads`."""
    at = labels.index("head") if "group" in labels else None
    return x if at is None else x.reshape(*x.shape[:at], -1, groups, *x.shape[at + 1 :])


def as_custom_call(op: Op, builder: Builder) -> Sequence[Value] | None:
    """Rewrites a cuDNN attention op as a custom call that can be sharded by example and by head.

    Returns `None`, leaving the op unsharded, if it has dropout (the mask depends on the shapes),
    offsets or page tables (they refer to the whole batch), or a `score_mod` function.
    """
    unsplit = any(value.size for value in op.inputs[_OFFSETS:_OPERANDS])
    if unsplit or op.params["dropout_rate"] or op.params.get("score_mod"):
        return None
    is_heads_first = op.params["layout"] == _HEADS_FIRST

    def ordered(heads: tuple[str, ...], position: str, width: str) -> tuple[str, ...]:
        return ("b", *heads, position, width) if is_heads_first else ("b", position, *heads, width)

    both, bias = ("head", "group"), op.inputs[_BIAS]
    q, out = ordered(both, "t", "d"), ordered(both, "t", "e")
    k, v = ordered(("head",), "s", "d"), ordered(("head",), "s", "e")
    bias_labels: tuple[str, ...] = ("unused",)
    if bias.size:
        examples = "b" if bias.shape[0] > 1 else "one"
        bias_labels = (examples, *(both if bias.shape[1] > 1 else ("one",)), "t", "s")
    lengths = [("b",) if value.size else ("unused",) for value in op.inputs[_BIAS + 1 : _OPERANDS]]
    statistics = ("b", *both, "t")
    operands = (q, k, v, bias_labels, *lengths, statistics, out, out)[: len(op.inputs)]
    all_results = (out, statistics) if op.name == FORWARD else (q, k, v, bias_labels)
    results = all_results[: len(op.outputs)]
    call = _CudnnCall(op.primitive, tuple(op.params.items()), operands, results)
    loops = "de" if op.name == FORWARD else "ddeee"
    box = CustomCall(call, operands, results, frozenset({"b", *both}), tuple(loops))
    heads = 1 if is_heads_first else 2
    groups = op.inputs[0].shape[heads] // op.inputs[1].shape[heads]

    def wrapped(*arrays: Any) -> list[Any]:
        split = [_split_heads(x, dims, groups) for x, dims in zip(arrays, operands, strict=True)]
        return [*map(_merge_heads, custom_call_p.bind(*split, box=box), results)]

    return builder.call_all(wrapped, op.inputs)
