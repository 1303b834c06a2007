"""Lets JAX's own cuDNN wrapper run on a CPU, with plain ops in place of the two library calls.

What cuDNN does not promise, such as the contents of padded places, comes back as NaN.
"""

import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as wrapper  # noqa: TID251
from jax.interpreters import mlir

from autopar.rewrites.attention import kernel_choice

CALLS = []
"""The half, the queries' shape, the mask, the window and whether there is a bias, as lowered."""


def _scores(half, q, k, bias, q_length, kv_length, params):
    mask, window = params["mask_type"].name, params["sliding_window_length"]
    CALLS.append((half, q.shape, mask, window, bool(bias.size)))
    k = k.repeat(q.shape[2] // k.shape[2], 2)
    scores = jnp.einsum("bthd,bshd->bhts", q, k) * params["scale"] + (bias if bias.size else 0)
    t, s = jnp.arange(q.shape[1])[:, None], jnp.arange(k.shape[1])
    is_open = (s <= t if "CAUSAL" in mask else True) & (s > t - window if window else True)
    rows, keys = jnp.ones((len(q), len(t)), bool), jnp.ones((len(q), len(s)), bool)
    if "PADDING" in mask:
        rows, keys = q_length[:, None] > t.T, s < kv_length[:, None]
    is_open = is_open & rows[:, None, :, None] & keys[:, None, None]
    return scores, is_open, rows[..., None, None], keys[..., None, None]


def _wide(*arrays):
    return [x.astype("float32") for x in arrays]


def _forward(q, k, v, bias, q_length, kv_length, *unused, **params):
    dtype, (q, k, v) = q.dtype, _wide(q, k, v)
    scores, is_open, rows, _ = _scores("forward", q, k, bias, q_length, kv_length, params)
    scores = jnp.where(is_open, scores, -jnp.inf)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    total = weights.sum(-1, keepdims=True)
    out = jnp.einsum("bhts,bshd->bthd", weights / total, v.repeat(q.shape[2] // v.shape[2], 2))
    results = [jnp.where(rows, out, jnp.nan).astype(dtype), scores.max(-1) + jnp.log(total[..., 0])]
    return results[: 1 + params["is_training"]]


def _backward(q, k, v, bias, q_length, kv_length, *rest, **params):
    dtype, groups = q.dtype, q.shape[2] // k.shape[2]
    q, k, v, log_total, out, cotangent = _wide(q, k, v, *rest[-3:])
    scores, is_open, rows, keys = _scores("backward", q, k, bias, q_length, kv_length, params)
    weights = jnp.where(is_open, jnp.exp(scores - log_total[..., None]), 0)
    of_weights = jnp.einsum("bthd,bshd->bhts", cotangent, v.repeat(groups, 2))
    mean = jnp.einsum("bthd,bthd->bht", cotangent, out)[..., None]
    of_scores = jnp.where(is_open, weights * (of_weights - mean), 0)
    dq = jnp.einsum("bhts,bshd->bthd", of_scores, k.repeat(groups, 2)) * params["scale"]
    dk = jnp.einsum("bhts,bthd->bshd", of_scores, q) * params["scale"]
    dv = jnp.einsum("bhts,bthd->bshd", weights, cotangent)
    dk, dv = (x.reshape(*k.shape[:3], groups, -1).sum(3) for x in (dk, dv))
    found = [jnp.where(real, x, jnp.nan) for real, x in ((rows, dq), (keys, dk), (keys, dv))]
    if params["variadic_args"][1]:
        found.append(of_scores.sum([d for d in (0, 1) if bias.shape[d] == 1], keepdims=True))
    return [x.astype(dtype) for x in found]


for primitive, fn in (
    (wrapper._dot_product_attention_fwd_p_wrapper, _forward),
    (wrapper._dot_product_attention_bwd_p_wrapper, _backward),
):
    mlir.register_lowering(primitive, mlir.lower_fun(fn), platform="cpu")


def install(monkeypatch, is_chosen=True):
    """With `is_chosen`, autopar takes this machine for an H100."""
    CALLS.clear()
    monkeypatch.setattr(wrapper, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(wrapper, "check_compute_capability", lambda capability: True)
    if is_chosen:
        monkeypatch.setattr(kernel_choice, "_local_target", lambda: kernel_choice.Target("gpu", 9))
