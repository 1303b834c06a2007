import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.oracle import (
    gradient_step,
    mlp,
    mlp_apply,
    mlp_loss,
    normal,
    parallel,
    sgd_step,
    training,
)

ARGS = mlp()
LAYER = f"oracle.py:{mlp_apply.__code__.co_firstlineno + 2}"


def test_the_summary():
    plan = parallel(sgd_step, 4, {"*.w": P(None, "tp")}, pp=2, dp=2, tp=2).plan(*ARGS)
    lines = [" ".join(line.split()) for line in str(plan).splitlines()]
    assert lines[0].startswith("Plan for the mesh (pp=2, dp=2, tp=2): 4 micro-batches, 1F1B")
    assert "params.*.w 4 f32[16,16]@[-, tp]" in lines
    assert "rank 1: 1F0 1D0 1F1 1D1 1F2 1D2 1F3 1D3" in lines
    assert (
        plan.exact and plan.mesh.shape == (2, 2, 2) and plan.strategy.pipeline.accumulate_steps == 4
    )


def test_an_idle_axis_is_a_warning():
    assert "Warning: tp splits nothing" in str(
        parallel(sgd_step, shardings={"params.*": P()}, tp=2).plan(*ARGS)
    )


def test_collectives_have_bytes_and_lines():
    plan = parallel(sgd_step, 4, pp=2, dp=2).plan(*ARGS)
    assert {
        (c.kind, c.axes, c.bytes, c.times) for c in plan.collectives if c.source.endswith(LAYER)
    } == {
        ("send", ("pp",), 2 * 16 * 4, 4),
        ("all_reduce", ("dp",), 16 * 16 * 4, 1),
        ("all_reduce", ("dp",), 16 * 4, 1),
    }


def test_the_bubble_shrinks_with_more_micro_batches():
    bubbles = [parallel(sgd_step, n, pp=2).plan(*mlp(16, 64)).bubble for n in (1, 4, 16)]
    assert bubbles[0] == pytest.approx(0.5) and bubbles == sorted(bubbles, reverse=True)


def test_a_ranks_program():
    plan = parallel(sgd_step, 2, pp=2, dp=2).plan(*ARGS)
    program = plan.program(3)
    assert [op.name for op in program.ops if op.name in ("send", "receive")] == ["receive", "send"]
    assert all(3 in op.dist_attr.mesh.process_ids for op in program.ops)
    assert "psum" in str(program.jaxpr) and "f32[4,16]" in str(program.jaxpr)
    assert "f32[8,16]@[dp, -] = dot_general(" in str(program) and LAYER in str(program)
    with pytest.raises(ap.MeshError, match="no device 4"):
        plan.program(4)


def test_a_transfer_is_a_send_and_a_receive_and_a_scalar_appears_once():
    def fn(params, count, batch):
        rate = jnp.cos(count)
        return jax.tree.map(lambda w, g: w - rate * g, params, jax.grad(mlp_loss)(params, batch))

    plan = parallel(fn, 2, pp=2, dp=2).plan(ARGS[0], 1.0, ARGS[1])
    send, receive = (
        next(op for op in plan.program(r).ops if op.name == n)
        for r, n in [(1, "send"), (3, "receive")]
    )
    assert (len(send.inputs), send.outputs, receive.inputs, len(receive.outputs)) == (1, (), (), 1)
    assert send.dist_attr.mesh == receive.dist_attr.mesh == ap.ProcessMesh(range(4), ["merged"])
    assert [sum(op.name == "cos" for op in plan.program(rank).ops) for rank in range(4)] == [1] * 4
    line = next(
        line for line in str(plan.program(2)).splitlines() if "sum(dp) = dot_general" in line
    )
    assert line.endswith(f"# (pp=1, dp=2) 2,3 | backward | /params_3/ | tests/{LAYER}")


def warnings_of(fn, *args, **options):
    return "\n".join(parallel(fn, **options).plan(*args).warnings)


def test_a_large_bubble_and_unbalanced_stages_are_warnings_with_remedies():
    args = mlp(8, 64)
    assert "from 2 to 16" in warnings_of(sgd_step, *args, micro=2, pp=4)
    assert not warnings_of(sgd_step, *args, micro=16, pp=4)
    found = warnings_of(sgd_step, *args, micro=8, pp=2, options={"cuts": ["params_1"]})
    assert "unbalanced: stage 1 has 1.8 times" in found and "bubble" not in found


def test_a_large_reshard_is_a_warning_with_its_line():
    args, column, row = mlp(4, 512, 1024), P(None, "tp"), P("tp", None)
    found = warnings_of(mlp_loss, *args, shardings={"*.w": column}, tp=2)
    assert f"{LAYER}: a large reshard, all_gather along tp" in found
    assert not warnings_of(sgd_step, *args, shardings={"*[02].w": column, "*.w": row}, tp=2)
    assert not warnings_of(sgd_step, *args, fsdp=2)


def test_80_layers_fit_one_screen():
    params, batch = mlp(80, 16, 64)
    step = parallel(training(tx := optax.adam(0.1)), 32, {"*.w": P(None, "tp")}, pp=8, tp=2)
    lines = str(step.plan(params, tx.init(params), batch)).splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 160
    assert any(line.startswith("7 ") and re.search(r"params_\d+-79$", line) for line in lines)
    assert "params.*.w 80 f32[16,16]@[-, tp] mu, nu" in [" ".join(x.split()) for x in lines]


@pytest.mark.parametrize("reverse", [False, True])
def test_stages_name_the_trips_of_a_scan(reverse):
    def loss_fn(w, batch):
        return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), batch, w, reverse=reverse)[
            0
        ].sum()

    text = str(parallel(gradient_step(loss_fn), 4, pp=2).plan(normal(6, 8, 8), normal(8, 8)))
    assert re.findall(r"B +params_(\S+)$", text, re.M) == ["0-2", "3-5"][:: -1 if reverse else 1]


def test_html_has_every_weight_and_escapes_the_users_names():
    name = "<img src=x>\x1b[2J"

    def fn(params, batch):
        with jax.named_scope(name):
            return batch @ params[name] + params["whole"]

    step = parallel(fn, shardings={"*J": P(None, "tp")}, tp=2, other=2)
    plan = step.plan({name: normal(4, 4), "whole": 1.0}, normal(2, 4))
    html = plan._repr_html_()
    assert "<img" not in html and html.count("&lt;img") == 2 and "params.whole" in html
    assert html.index("Warning") < html.index("Predicted") and "\x1b" not in str(plan)


def test_a_peak_beyond_the_named_hardware_is_a_warning():
    shapes = [{"w": jax.ShapeDtypeStruct((2**18, 2**18), "f4"), "b": 0.0}]
    batch = dict.fromkeys("xy", jax.ShapeDtypeStruct((2, 2**18), "f4"))
    step = ap.parallelize(mlp_loss, ap.make_mesh(dp=2), strategy={"auto": {"hardware": "h100"}})
    assert "256.0 GiB is more than the 74.5 GiB of h100" in step.plan(shapes, batch).warnings[0]


@pytest.mark.parametrize("options", [{"cuts": ["layers.2"]}, {"vpp_seg_method": "layers"}])
def test_layers_that_are_named_by_their_number_alone(options):
    def loss_fn(params, batch):
        with jax.named_scope("layers"):
            for i, w in enumerate(params):
                batch = jax.named_call(jnp.matmul, name=str(i))(batch, w)
        return batch.sum()

    step = parallel(gradient_step(loss_fn), 4, options=options, pp=2)
    text = str(step.plan([normal(8, 8)] * 4, normal(8, 8)))
    assert re.findall(r"B +layers_(\S+)$", text, re.M) == ["0-1", "2-3"]
