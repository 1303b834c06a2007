"""Single ops and links. The H100's shares of its peak are those that docs/gpus.md has measured."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

import autopar as ap
from autopar.cost.time import link_among
from benchmarks.plain_llama import LLAMA_8B, plain_attention

H100, V5E = ap.Hardware.named("h100"), ap.Hardware.named("tpu-v5e")


def seconds(fn, *shapes, hardware=H100, dtype="bfloat16"):
    step = ap.parallelize(fn, ap.make_mesh(dp=1), strategy={"auto": {"hardware": hardware}})
    return step.plan(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes)).estimate.time["compute"]


@pytest.mark.parametrize(("rows", "share"), [(8192, 0.69), (512, 0.64), (128, 0.29)])
def test_a_matmul_with_few_rows_is_bound_by_memory(rows, share):
    flops = 2 * rows * 4096 * 14336
    found = flops / seconds(lambda x, w: x @ w, (rows, 4096), (4096, 14336)) / H100.flops
    assert found == pytest.approx(share, rel=0.2)


@pytest.mark.parametrize(
    ("length", "width", "share"),
    [(1024, 128, 0.29), (4096, 128, 0.46), (32768, 128, 0.57), (4096, 64, 0.38)],
)
@pytest.mark.wide(2)
def test_attention_is_slower_on_short_sequences_and_narrow_heads(length, width, share):
    def both(q, k, v):
        return jax.vjp(plain_attention, q, k, v)[1](q)

    shape, flops = (32768 // length, length, 32, width), 7 * 32768 * length * 32 * width
    assert flops / seconds(both, *[shape] * 3) / H100.flops == pytest.approx(share, rel=0.15)


def test_a_chain_of_elementwise_ops_reads_and_writes_once():
    found = seconds(lambda x, y: (jnp.tanh(x) * y + x, x * y), (1 << 28,), (1 << 28,))
    assert found == pytest.approx(4 * 2**29 / H100.memory_bandwidth / 0.85, rel=0.02)


def test_a_tpu_pads_narrow_matmuls():
    narrow, wide = (
        seconds(jnp.matmul, (65536, 8192), (8192, n), hardware=V5E) for n in (1025, 1152)
    )
    assert narrow == pytest.approx(wide)


def test_compute_grows_in_proportion_to_the_depth():
    def compute(depth):
        model = dataclasses.replace(LLAMA_8B, depth=depth, vocabulary=256)
        step = ap.parallelize(model.step, ap.make_mesh(tp=2), strategy={"auto": {"hardware": H100}})
        return step.plan(*model.types(1, 8192)).estimate.time["compute"]

    one, two, six = map(compute, (1, 2, 6))
    assert six - two == pytest.approx(4 * (two - one), rel=0.01)


def test_links_between_hosts():
    ring, all_to_all = (link_among(H100, 64, 8, is_all_to_all) for is_all_to_all in (False, True))
    assert ring.bandwidth == pytest.approx(8 * 50e9 * H100.link_efficiency)
    assert all_to_all.bandwidth == pytest.approx(63 / 56 * 50e9 * H100.link_efficiency)
    assert link_among(H100, 1024, 8).latency > 5 * ring.latency


def test_links_of_a_torus():
    def axes(devices, nearby):
        return link_among(V5E, devices, nearby).bandwidth / V5E.link_efficiency / 100e9

    assert [axes(8, 8), axes(16, 16), axes(256, 256)] == pytest.approx([0.5, 1, 2])
    assert axes(2, 1) == pytest.approx(1 / 32)  # Between two slices.
