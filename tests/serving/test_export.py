"""Exported functions, beside the same function under `jax.jit`."""

import collections
import dataclasses
import enum
import functools
import json

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file

import autopar as ap
from autopar.serving import int8
from tests.oracle import (
    assert_same,
    bytes_on,
    mlp,
    mlp_apply,
    normal,
    parallel,
    relative_error,
    run_script,
    training,
)

COLUMNS = {"params.*.w": P(None, "tp")}
slow = pytest.mark.slow


def forward(params, batch):
    return mlp_apply(params, batch["x"])


@pytest.fixture
def loaded(tmp_path):
    def export_and_load(*args, **options):
        ap.export(*args, path=tmp_path / "artifact", **options)
        return ap.load_exported(tmp_path / "artifact")

    return export_and_load


def stablehlo(tmp_path):
    files = sorted(tmp_path.glob("artifact/*.stablehlo"))
    return [jax.export.deserialize(bytearray(file.read_bytes())) for file in files]


@pytest.mark.parametrize(
    "options",
    [
        {"dp": 1},
        {"pp": 2, "dp": 2, "tp": 2, "micro": 2, "shardings": COLUMNS},
        pytest.param({"dp": 1, "micro": 4}, marks=slow),
        pytest.param({"fsdp": 4}, marks=slow),
        pytest.param({"pp": 4, "micro": 4, "mode": "ZBH1"}, marks=slow),
        pytest.param({"pp": 2}, marks=slow),
    ],
    ids=str,
)
def test_an_exported_training_step_takes_its_own_results(options, loaded, tmp_path):
    tx, (params, batch) = optax.sgd(0.1, momentum=0.9), mlp()
    fn, state = training(tx), (params, tx.init(params))
    shapes = jax.eval_shape(lambda *args: args, *state, batch)
    step, expected = loaded(parallel(fn, donate=(0, 1), **options), *shapes), state
    for _ in range(2):
        *state, loss = step(*state, batch)
        *expected, expected_loss = jax.jit(fn)(*expected, batch)
    assert_same((state, loss), (expected, expected_loss))
    (program,) = stablehlo(tmp_path)
    assert program.platforms == ("cpu", "cuda", "tpu") and program.nr_devices == step.mesh.size


def test_weights_are_stored_once_and_each_device_holds_its_piece(loaded, tmp_path):
    params, batch = mlp()
    params[3] = params[0]
    options = {"weights": "params", "dynamic": {"batch": "b"}, "buckets": [4, 16]}
    step = loaded(parallel(forward, dp=2, tp=4, shardings=COLUMNS), params, batch, **options)
    assert len(load_file(tmp_path / "artifact/weights0.safetensors")) == 6
    for part in batch, jax.tree.map(lambda x: x[:4], batch):
        assert_same(step(part), jax.jit(forward)(params, part))
    held = [array for _, array in step._resident._placed.values()]
    assert bytes_on(0, held) <= sum(x.nbytes for x in jax.tree.leaves(params)) / 3
    other = jax.tree.map(np.negative, params)
    assert_same(step(other, batch), jax.jit(forward)(other, batch))


def attention(params, batch):
    x = params["table"][batch["tokens"]]
    x, _ = ap.ops.fused_rms_norm(x, params["scale"], None, 1e-6, 2)
    q = (x @ params["q"]).reshape(*x.shape[:2], 2, 4)
    x = jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)
    x = ap.ops.fused_bias_act(x @ params["out"], params["scale"], act_method="gelu")
    return {"logits": x @ params["table"].T, "count": (batch["tokens"] >= 0).sum(1)}


def attention_inputs(rows, length):
    shapes = {"table": (11, 8), "scale": (8,), "q": (8, 8), "out": (8, 8)}
    params = {name: normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}
    return params, {"tokens": np.arange(rows * length, dtype=np.int32).reshape(rows, -1) % 11}


ALL_FUSIONS = ap.BuildStrategy(
    fuse_dot_product_attention=True, fuse_gemm_epilogue=True, fuse_elewise_add_act_ops=True
)


def test_on_one_device_sizes_are_symbolic_through_the_fused_ops(loaded, tmp_path):
    step = ap.parallelize(attention, ap.make_mesh(dp=1), strategy=ap.Strategy(build=ALL_FUSIONS))
    run = loaded(step, *attention_inputs(2, 6), dynamic={"batch": "b, t"}, weights=0)
    assert len(stablehlo(tmp_path)) == 1
    for sizes in (1, 1), (5, 37):
        params, batch = attention_inputs(*sizes)
        assert_same(run(batch), jax.jit(attention)(params, batch))


def test_a_sharded_export_pads_only_what_was_declared_safe(loaded):
    options = {"dynamic": {"batch": "b, t"}, "buckets": {"b": [2], "t": [4, 8]}, "pad": "t"}
    step = parallel(attention, dp=2, tp=2, shardings={"*.q": P(None, "tp")})
    run = loaded(step, *attention_inputs(2, 8), pad_values={"batch": -1}, **options)
    for length in 3, 4, 5:
        inputs = attention_inputs(2, length)
        assert_same(run(*inputs), jax.jit(attention)(*inputs))
    with pytest.raises(ap.ExportError, match="t is 9, beyond the largest bucket of 8"):
        run(*attention_inputs(2, 9))
    with pytest.raises(ap.ExportError, match=r"b is 1, but its buckets are \[2\].*safe to pad"):
        run(*attention_inputs(1, 4))


def test_a_function_that_needs_numbers_falls_back_to_buckets(loaded):
    def fn(x):
        return sum(x[i] * i for i in range(x.shape[0]))

    with pytest.raises(ap.ExportError, match=r"test_export.py:\d+.*n symbolic.*Give buckets"):
        loaded(fn, normal(3), dynamic={"x": "n"})
    run = loaded(fn, normal(3), dynamic={"x": "n"}, buckets=[3, 5])
    assert_same(run(normal(5)), jax.jit(fn)(normal(5)))


def test_the_build_strategy_applies_on_export(loaded, tmp_path):
    inputs = attention_inputs(1, 2048)
    for build, has_scores in (ap.BuildStrategy(enable=False), True), (ALL_FUSIONS, False):
        step = ap.parallelize(attention, ap.make_mesh(tp=2), strategy=ap.Strategy(build=build))
        run = loaded(step, *inputs)
        assert ("2048x2048x" in stablehlo(tmp_path)[0].mlir_module()) == has_scores
    assert_same(run(*inputs), jax.jit(attention)(*inputs))


@slow
def test_bfloat16_passes_through_every_collective(loaded, tmp_path):
    params, batch = jax.tree.map(lambda x: x.astype(jnp.bfloat16), mlp())
    shardings = {"params.[02].w": P(None, "tp"), "params.[13].w": P("tp", None)}
    step = parallel(forward, 2, shardings, pp=2, fsdp=2, tp=2)
    found = loaded(step, params, batch, weights="params")(batch)
    assert found.dtype == jnp.bfloat16
    assert relative_error(found, jax.jit(forward)(params, batch)) < 2e-2
    text = stablehlo(tmp_path)[0].mlir_module()
    assert all(name in text for name in ("all_gather", "collective_permute"))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    total: jax.Array
    key: jax.Array


Pair = collections.namedtuple("Pair", "low high")
OFFSET = normal(4)


def test_keys_constants_statics_and_the_users_classes_survive(loaded):
    def fn(state, mode, *, scale):
        key, own = jax.random.split(state.key)
        total = state.total + OFFSET + scale * jax.random.normal(own, (4,)) * (mode == "noisy")
        return State(total, key), Pair(total.min(), None), {3: scale}

    state = State(normal(4), jax.random.key(1))
    step = ap.parallelize(fn, ap.make_mesh(dp=1), static_argnames="mode")
    run, expected = loaded(step, state, "noisy", scale=2.0), fn(state, "noisy", scale=0.5)
    new, pair, table = run(state, "noisy", scale=0.5)
    assert_same((new, pair.low, table), (expected[0], expected[1].low, {3: jnp.asarray(0.5)}))
    new, *_ = run(vars(state), scale=0.5)  # As a process without the class would call it.
    assert_same(new, vars(expected[0]))
    with pytest.raises(ap.ExportError, match="mode is static, and was exported as 'noisy'"):
        run(state, "calm", scale=0.5)


def test_nnx_and_equinox_models_can_be_the_weights(loaded):
    x, linear = normal(4, 8), nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    run = loaded(parallel(lambda model, batch: model(batch), dp=2), linear, x, weights="model")
    assert_same(run(x), linear(x))
    linear = eqx.nn.Linear(8, 3, key=jax.random.key(0))
    run = loaded(lambda model, x: jax.vmap(model)(x), linear, x, weights=0, dynamic={"x": "b"})
    assert_same(run(x[:3]), jax.vmap(linear)(x[:3]))
    norm = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    with pytest.raises(ap.ExportError, match="updates or returns NNX objects"):
        loaded(lambda model, x: model(x), norm, x)


def scanned(w, x):
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, w)[0]


INT8_USES = {
    "right": (lambda w, x: x @ w, (32, 24)),
    "left": (lambda w, x: (w @ x.T).T, (24, 32)),
    "tied": (lambda w, x: (x + w[jnp.arange(4)]) @ w.T, (24, 32)),
    "heads": (lambda w, x: jnp.einsum("bd,dhk->bhk", x, w), (32, 4, 6)),
    "experts": (lambda w, x: jnp.einsum("ed,edk->ek", x, w), (4, 32, 24)),
    "scan": (scanned, (3, 32, 32)),
    "cast": (lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16), (32, 24)),
}


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("use", INT8_USES)
def test_int8_weights_reach_the_matmuls(use, tp, loaded, tmp_path):
    (fn, shape), x = INT8_USES[use], normal(4, 32)
    w, shardings = normal(*shape) / 6, {"w": P(None, "tp")} if tp > 1 else None
    found = loaded(parallel(fn, tp=tp, shardings=shardings), w, x, weights="w", quantize="int8")(x)
    expected = jax.jit(fn)(w, x)
    assert found.dtype == expected.dtype and 0 < relative_error(found, expected) < 0.02
    assert load_file(tmp_path / "artifact/weights0.safetensors")["w"].dtype == np.int8
    lines = stablehlo(tmp_path)[0].mlir_module().splitlines()
    assert {line.count("xi8>") for line in lines if "stablehlo.dot_general" in line} == {2}


def test_int8_is_refused_where_xla_multiplies_it_wrongly(loaded, monkeypatch):
    w, x, matmul = normal(32, 6), normal(16, 32), jnp.matmul
    monkeypatch.setattr(jnp, "matmul", lambda *args, **options: 2 * matmul(*args, **options))
    int8.require_exact_int8_matmuls.cache_clear()
    with pytest.raises(ap.ExportError, match=r"32 ones gave 64.*autotune_level=0"):
        loaded(lambda w, x: x @ w, w, x, weights="w", quantize="int8")(x)


@pytest.mark.one_device
def test_each_channel_has_its_own_scale(loaded):
    w, x = normal(32, 6) * np.logspace(-4, 4, 6, dtype=np.float32), normal(16, 32)
    found = loaded(lambda w, x: x @ w, w, x, weights="w", quantize="int8")(x)
    assert max(relative_error(found[:, j], (x @ w)[:, j]) for j in range(6)) < 0.02


def test_exporting_needs_no_devices_and_loading_names_those_it_lacks(tmp_path):
    ap.export(parallel(forward, dp=16), *mlp(), path=tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["mesh"] == [["dp", 16]]
    with pytest.raises(ap.ExportError, match=r"16 device\(s\), but JAX sees 8"):
        ap.load_exported(tmp_path)


def test_it_runs_on_the_devices_given(tmp_path):
    ap.export(parallel(forward, 2, pp=2), *(inputs := mlp()), path=tmp_path, weights=0)
    found = ap.load_exported(tmp_path, devices=jax.devices()[6:])(inputs[1])
    assert {device.id for device in found.devices()} <= {6, 7}
    assert_same(found, jax.jit(forward)(*inputs))
    with pytest.raises(ap.ExportError, match=r"2 device\(s\), but devices has 3"):
        ap.load_exported(tmp_path, devices=jax.devices()[:3])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic": {"bach": "b"}}, "matches no leaf. The nearest paths are batch"),
        ({"dynamic": {"batch": "b"}}, r"b needs sizes, as in buckets="),
        ({"dynamic": {"batch": "b, c, d"}}, r"3 dimensions, but batch.x has shape \(16, 16\)"),
        ({"dynamic": {"batch": "b"}, "buckets": {"n": [2]}}, "buckets.*'n'"),
        ({"dynamic": {"batch": "b"}, "buckets": [0]}, "Each size in buckets"),
        ({"dynamic": {"params": "b"}, "weights": 0}, "among the weights"),
        ({"pad": "b"}, "pad needs dynamic"),
        ({"weights": "param"}, "weights.*params"),
        ({"quantize": "int4"}, "int8"),
        ({"quantize": "int8"}, "no stored weight"),
        ({"platforms": ["gpu"]}, "platform.*cuda"),
    ],
    ids=lambda x: str(x)[:30],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(ap.AutoparError, match=message):
        ap.export(parallel(forward, dp=2), *mlp(), path=tmp_path / "artifact", **options)
    assert not list(tmp_path.iterdir())


def test_bad_calls_name_the_leaf(loaded):
    run, batch = loaded(forward, *mlp(), weights="params"), mlp()[1]
    for change, message in [
        ({"x": batch["x"][:3]}, r"batch.x has shape \(3, 16\), but was exported with \(16, 16\)"),
        ({"x": batch["x"].astype(np.int32)}, "batch.x is int32, but was exported as float32"),
        ({"z": batch["x"]}, "has batch.z, which the exported function lacks"),
        ({"y": None}, "lacks batch.y"),
    ]:
        with pytest.raises(ap.ExportError, match=message):
            run(batch | change)
    with pytest.raises(ap.ArgumentError, match=r"takes \(params, batch\), or just \(batch\)"):
        run()


def test_a_branch_on_a_symbolic_size_is_never_lost(loaded):
    def fn(x):
        return x * 2 if x.shape[0] == 1 else x

    with pytest.raises(ap.ExportError, match=r"test_export.py:\d+.*tests b == 1"):
        loaded(fn, normal(4), dynamic={"x": "b"})
    run = loaded(fn, normal(4), dynamic={"x": ("b",)}, buckets={1, 4})
    assert_same([run(normal(n)) for n in (1, 4)], [jax.jit(fn)(normal(n)) for n in (1, 4)])
    settled = loaded(lambda x: x * (x.shape[0] != 0), normal(4), dynamic={"x": {0: "b"}})
    assert_same(settled(normal(3)), jnp.asarray(normal(3)))


def test_arguments_exported_by_keyword_keep_their_positions(loaded):
    assert loaded(lambda a, b: a - b, b=1.0, a=1.0)(5.0, 1.0) == 4
    run = loaded(lambda x, scale=1.0, shift=0.0: {(1, 2): x * scale + shift}, 1.0, shift=1.0)
    assert run(1.0, shift=3.0) == {(1, 2): 4}
    with pytest.raises(ap.ArgumentError, match="Give shift by keyword"):
        run(1.0, 3.0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: jax.Array
    times: int = dataclasses.field(metadata={"static": True})


def test_other_static_values_are_refused_wherever_they_hide(loaded):
    def scaler(times):
        return lambda x: x * times

    def norm(epsilon):
        return nnx.LayerNorm(4, epsilon=epsilon, rngs=nnx.Rngs(0))

    x, static = normal(4), ap.parallelize(lambda f, x: f(x), ap.make_mesh(dp=1), static_argnums=0)
    for fn, make in [
        (lambda own, x: own.x * own.times, functools.partial(Scaled, x)),
        (lambda own, x: own(x), norm),
        (lambda own, x: own(x), lambda n: eqx.nn.LayerNorm(4, eps=n)),
        (static, scaler),
    ]:
        run = loaded(fn, make(2), x)
        assert_same(run(make(2), x), jnp.asarray(fn(make(2), jnp.asarray(x))))
        with pytest.raises(ap.ExportError, match="static"):
            run(make(3), x)


def test_padding_that_could_stay_in_a_result_is_refused(loaded):
    step = parallel(lambda batch: batch[:, :4], dp=2)
    with pytest.raises(ap.ExportError, match="does not grow one for one with t"):
        loaded(step, normal(2, 16), dynamic={"batch": "_, t"}, buckets=[8, 16], pad="t")


def test_weights_that_stay_floats_are_named(loaded):
    params = {"stack": normal(2, 8, 8), "head": normal(8, 8)}
    with pytest.warns(UserWarning, match="67% of the weights, such as p.stack"):
        loaded(
            lambda p, x: x @ p["stack"][1] @ p["head"],
            params,
            normal(8),
            weights=0,
            quantize="int8",
        )


class Mode(enum.Enum):
    UP, DOWN = 1, 2


class Plain:
    def __init__(self, gain):
        self.gain = gain


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    w: jax.Array
    held: object = dataclasses.field(metadata={"static": True})


class HoldingModule(nnx.Module):
    def __init__(self, w, held):
        self.w, self.held = nnx.Param(w), held


def adding(amount):
    return lambda x: x + amount


STATICS = {
    "functions": lambda: (jax.nn.relu, jnp.tanh),
    "custom derivatives": lambda: (jax.nn.relu, jax.nn.relu6),
    "lambdas": lambda: (lambda x: x * 2, lambda x: x + 2),
    "comparisons": lambda: (lambda x: x > 0, lambda x: x < 0),
    "closed-over arrays": lambda: (adding(jnp.float32(1)), adding(jnp.float32(2))),
    "wrappers": lambda: (jnp.tanh, functools.wraps(jnp.tanh)(lambda x: 2 * jnp.tanh(x))),
    "namesakes": lambda: (jnp.round, jax.lax.round),
    "closures": lambda: (adding(1), adding(2)),
    "partials": lambda: [functools.partial(jax.nn.gelu, approximate=x) for x in (True, False)],
    "enums": lambda: (Mode.UP, Mode.DOWN),
    "dtypes": lambda: (jnp.float32, jnp.bfloat16),
    "NumPy's dtypes": lambda: (np.dtype("float32"), np.dtype("float16")),
    "objects": lambda: (Plain(1), Plain(2)),
    "sets": lambda: (frozenset("ab"), frozenset("ac")),
    "bytes": lambda: (b"a", b"b"),
}
HOLDERS = {
    "a field": lambda held: Holder(jnp.ones(2), held),
    "an NNX module": lambda held: HoldingModule(jnp.ones(2), held),
    "a GraphDef": lambda held: nnx.split(HoldingModule(jnp.ones(2), held)),
    "a tree's GraphDef": lambda held: nnx.split(HoldingModule(jnp.ones(2), held), graph=False),
    "an argument": lambda held: held,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("name", STATICS)
@pytest.mark.wide(3)
def test_a_static_value_of_any_kind_must_be_the_exported_one(name, holder, tmp_path):
    static, x, hold = (0,) * (holder == "an argument"), normal(2), HOLDERS[holder]
    step = ap.parallelize(lambda model, x: 2 * x, ap.make_mesh(dp=1), static_argnums=static)
    ap.export(step, hold(STATICS[name]()[0]), x, path=tmp_path / "e", platforms=["cpu"])
    run, (same, other) = ap.load_exported(tmp_path / "e"), STATICS[name]()
    assert_same(run(hold(same), x), 2 * x)
    with pytest.raises(ap.ExportError, match="static"):
        run(hold(other), x)


def test_equal_statics_have_equal_digests_in_another_process():
    source = """
        import dataclasses, functools, jax, optax
        from flax import linen, nnx
        from autopar.serving.statics import static_digest, static_fields

        class Options:
            def __init__(self):
                self.names = set("abcdefgh")

            def __repr__(self):
                return f"Options({self.names})"

            @functools.cached_property
            def count(self):
                return len(self.names)

        options = Options()
        model = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(SEED))
        SEED and options.count
        print(static_digest([options, optax.adamw(0.1), linen.Dense(3).apply, jax.nn.gelu]))
        print(static_fields(model), static_fields(nnx.split(model)))
    """
    assert run_script(source.replace("SEED", "0")) == run_script(source.replace("SEED", "1"))


def test_symbolic_sizes_are_refused_where_branches_would_go_unseen(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.setprofile", lambda _: None)
    with pytest.raises(ap.ExportError, match="cannot be detected"):
        ap.export(lambda x: x + 1, np.ones(3), path=tmp_path / "x", dynamic={"x": "n"})
