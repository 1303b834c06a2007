"""Generation, beside the whole model run again for each token."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import autopar as ap
from autopar.serving.sampling import Sampling
from examples.serve import SHARDINGS
from models.gpt2 import GPT2, GPT2Config
from models.llama import Llama, LlamaConfig
from tests.compiler.test_host_memory import on_host
from tests.oracle import normal

VOCAB, LENGTH, NEW = 37, 32, 6
PROMPTS = [[5, 9, 2, 30, 7], [11], [3, 3, 8, 1, 0, 36, 12, 20, 4], [8, 2], [17, 4, 4]]
GPT2_SHARDINGS = {"*.qkv.kernel": P(None, "tp"), "*.attn.proj.kernel": P("tp", None)}
slow = pytest.mark.slow


def shaken(tree):
    """Initial weights are too small for the context to matter."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([x + normal(*x.shape, seed=i) * 0.3 for i, x in enumerate(leaves)])


@functools.cache
def language_model(name):
    """The model, its weights if it does not hold them, and a function from tokens to logits."""
    if name == "gpt2":
        model = GPT2(GPT2Config(VOCAB, LENGTH, width=16, depth=2, heads=4), rngs=nnx.Rngs(0))
        nnx.update(model, shaken(nnx.state(model, nnx.Param)))
        return model, None, functools.partial(nnx.jit(GPT2.__call__), model)
    model = Llama(LlamaConfig(VOCAB, 16, depth=2, heads=4, kv_heads=2, hidden=24))
    params = shaken(jax.jit(model.init)(jax.random.key(0), np.zeros((1, 1), int))["params"])
    return model, params, jax.jit(functools.partial(model.apply, {"params": params}))


def without_cache(logits_of, prompts=PROMPTS, count=NEW, length=LENGTH):
    rows = [list(prompt) for prompt in prompts]
    for _ in range(count):
        logits = np.asarray(logits_of(np.array([row + [0] * (length - len(row)) for row in rows])))
        rows = [
            [*row, int(own[len(row) - 1].argmax())] for row, own in zip(rows, logits, strict=True)
        ]
    return [row[-count:] for row in rows]


@functools.cache
def generator(name="llama", each=1, **axes):
    model, params, _ = language_model(name)
    shardings = {"llama": SHARDINGS, "gpt2": GPT2_SHARDINGS}[name] if "tp" in axes else None
    options = {"shardings": shardings, "strategy": {"pipeline": {"generation_batch_size": each}}}
    return ap.Generator(
        model, params, ap.make_mesh(**axes or {"dp": 1}), max_length=LENGTH, **options
    )


def spread():
    return generator("llama", 1, pp=2, dp=2, tp=2)


@pytest.mark.parametrize(
    ("name", "each", "axes"),
    [
        ("gpt2", 1, {}),
        ("llama", 1, {"pp": 2, "dp": 2, "tp": 2}),
        pytest.param("llama", 1, {}, marks=slow),
        pytest.param("llama", 2, {"fsdp": 2}, marks=slow),
        pytest.param("gpt2", 2, {"pp": 2, "tp": 2}, marks=slow),
        pytest.param("gpt2", 1, {"tp": 3}, marks=slow),
    ],
    ids=str,
)
@pytest.mark.wide(2)
def test_greedy_tokens_are_the_whole_models_live_and_loaded(name, each, axes, tmp_path):
    live, expected = generator(name, each, **axes), without_cache(language_model(name)[2])
    assert len({*np.ravel(expected)}) >= 5
    assert ap.generate(live, PROMPTS, NEW) == expected
    ap.export(live, path=tmp_path)
    assert ap.generate(ap.load_exported(tmp_path), PROMPTS, NEW) == expected


def test_decoding_compiles_nothing_after_the_first_token(caplog):
    events = ap.generate(spread(), PROMPTS, NEW, top_k=3, stream=True)
    next(events)
    with jax.log_compiles():
        assert len(list(events)) == len(PROMPTS) * NEW - 1
    assert not caplog.messages


@pytest.mark.parametrize("make", [generator, spread])
def test_the_cache_stays_in_its_memory_on_its_stage(make, monkeypatch):
    live, addresses = make(), []
    ap.generate(live, PROMPTS[:1], NEW)
    sizes = live._sizes(1, 5, 5 + NEW)
    key = tuple((name, sizes[name]) for name in ("batch", "length"))
    phase = live._phases[key]

    def run(*arrays):
        *cache, logits = phase.run(*arrays)
        shards = [shard for leaf in cache for shard in leaf.addressable_shards]
        addresses.append(
            [(x.device.id, x.data.shape, x.data.unsafe_buffer_pointer()) for x in shards]
        )
        return *cache, logits

    monkeypatch.setitem(live._phases, key, phase._replace(run=run))
    ap.generate(live, PROMPTS[:1], NEW)
    assert len(addresses) == NEW and all(own == addresses[0] for own in addresses)
    # Four leaves, each on one stage, with one row and its share of the two heads.
    size = 2 // live.mesh.axis_size("tp") * 16 * 4
    assert [np.prod(x[1]) for x in addresses[0]] == [size] * (4 if live.mesh.size == 1 else 16)


@pytest.mark.parametrize("axes", [{"dp": 1}, {"pp": 2, "tp": 2}], ids=str)
def test_decoding_has_no_room_for_a_copy_of_the_cache(axes):
    model = Llama(LlamaConfig(VOCAB, 128, depth=2, heads=2, kv_heads=2, hidden=24))
    params = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), int))["params"]
    options = {"max_length": 4096, "shardings": SHARDINGS if "tp" in axes else None}
    live = ap.Generator(
        model, jax.tree.map(jnp.zeros_like, params), ap.make_mesh(**axes), **options
    )
    for compiled in live._phase({"batch": 1, "length": 4096}).runner.executables.values():
        assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 64 * 4 / 2


def test_gpt2s_cache_is_split_by_head():
    layouts = generator("gpt2", tp=2).plan().layouts
    assert {x.dims_mapping[1] for path, x in layouts.items() if "cache" in path} == {("tp",)}


def test_only_activations_cross_a_cut():
    sent = [x.bytes for x in spread().plan().collectives if "pp" in x.axes]
    assert sent and max(sent) <= 16 * 4


def test_micro_batches_take_turns_so_that_each_stage_has_one():
    order = [i for i, _ in ap.generate(spread(), [[1], [2], [3], [4]], 2, stream=True)]
    assert order == [0, 1, 2, 3] * 2


def test_stop_tokens_end_their_own_sequence_only():
    whole = ap.generate(spread(), PROMPTS, NEW)
    stop = whole[0][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in whole]
    assert ap.generate(spread(), PROMPTS, NEW, stop_tokens=stop) == expected != whole


def test_samples_depend_on_the_seed_and_not_on_the_mesh():
    options = {"temperature": 2.0, "top_k": 20, "top_p": 0.9}
    found = ap.generate(spread(), PROMPTS, NEW, seed=1, **options)
    assert found == ap.generate(generator(), PROMPTS, NEW, seed=1, **options)
    assert found != ap.generate(spread(), PROMPTS, NEW, seed=2, **options)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1, None, None), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5, None, None), np.array([1, 16, 4, 9]) / 30),
        (Sampling(None, 2, None), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(None, None, 0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(None, 2, 0.5), [0, 1, 0, 0]),
        (Sampling(0, 3, None), [0, 1, 0, 0]),
    ],
)
def test_draws_have_the_right_distribution(sampling, expected):
    sample = sampling.sampler(jax.NamedSharding(ap.make_mesh(dp=1).to_jax(), P()))
    logits = np.tile(np.log(np.float32([0.1, 0.4, 0.2, 0.3])), (8000, 1))
    tokens = sample(logits, np.uint32(0), np.arange(8000, dtype=np.uint32), np.uint32(0))
    shares = np.bincount(np.ravel(tokens), minlength=4) / 8000
    np.testing.assert_allclose(shares, expected, rtol=0.1)


class Bag(eqx.Module):
    """A user's own model: each token sees the mean of those so far."""

    table: jax.Array
    head: jax.Array

    def cache_shapes(self, batch_size, length):
        return jax.ShapeDtypeStruct((batch_size, length, 8), jnp.float32)

    def decode(self, cache, tokens, start):
        at = start[:, None] + jnp.arange(tokens.shape[1])
        cache = jax.vmap(lambda old, at, new: old.at[at].set(new))(cache, at, self.table[tokens])
        is_seen = jnp.arange(cache.shape[1]) <= at[..., None]
        return jnp.sin(is_seen @ cache) @ self.head, cache


def test_a_users_own_model_takes_long_prompts_in_chunks_and_fills_the_cache(tmp_path):
    model, prompts = Bag(normal(VOCAB, 8), normal(8, VOCAB)), [list(range(30)) * 19, [4, 2]]
    whole = lambda tokens: jnp.sin(model.table[tokens].cumsum(1)) @ model.head  # noqa: E731
    live = ap.Generator(model, max_length=573)
    ap.export(live, path=tmp_path)
    for own in live, ap.load_exported(tmp_path):
        long, short = ap.generate(own, prompts)
        assert [long, short[:3]] == without_cache(whole, prompts, 3, 573) and len(short) == 571


def test_int8_generators_store_int8_and_mostly_agree(tmp_path):
    model = Bag(normal(VOCAB, 8), normal(8, VOCAB))
    with pytest.warns(UserWarning, match="params.table"):
        ap.export(ap.Generator(model, max_length=16, quantize="int8"), path=tmp_path)
    assert '"int8"' in (tmp_path / "manifest.json").read_text()
    prompts = [[i] for i in range(VOCAB)]
    found = ap.generate(ap.load_exported(tmp_path), prompts, 1)
    assert (
        np.mean(np.equal(found, ap.generate(ap.Generator(model, max_length=16), prompts, 1))) > 0.9
    )


def test_logits_that_are_not_finite_are_an_error():
    model = Bag(normal(VOCAB, 8), normal(8, VOCAB) * np.nan)
    with pytest.raises(ap.NonFiniteError, match=r"new token 1 of prompts\[0\]"):
        ap.generate(ap.Generator(model, max_length=4), [[1]])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[1] * 33], {}, "33 tokens.*longer than the cache, which holds 32"),
        ([[1], [1] * 30], {"max_new_tokens": 3}, r"prompts\[1\].*ask for at most 2"),
        ([[1], []], {}, r"prompts\[1\] is empty"),
        ([1, 2], {}, r"pass \[prompt\]"),
        ("Hello", {}, "Tokenize"),
        ([[1, VOCAB]], {"max_new_tokens": 6}, "has the token 37, but the model's ids run from 0"),
        ([[1]], {"top_p": 1.5}, "top_p"),
        ([[1]], {"temperature": -1}, "temperature"),
    ],
    ids=lambda x: str(x)[:20],
)
def test_bad_requests_fail_at_once_even_when_streamed(prompts, options, message):
    with pytest.raises(ap.GenerationError, match=message):
        ap.generate(generator(), prompts, stream=True, **options)


def test_a_model_without_the_interface_is_told_of_it():
    with pytest.raises(ap.GenerationError, match="Linear has no method decode"):
        ap.Generator(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), max_length=8)


@pytest.mark.parametrize("places", [lambda length: 1, lambda length: min(length, 20)])
def test_a_ring_or_a_recurrent_state_is_refused(places):
    class Forgetful(Bag):
        def cache_shapes(self, batch_size, length):
            return super().cache_shapes(batch_size, places(length))

    with pytest.raises(ap.GenerationError, match="whatever the length"):
        ap.Generator(Forgetful(normal(VOCAB, 8), normal(8, VOCAB)), max_length=32)


@pytest.mark.parametrize("axes", [{"dp": 1}, {"pp": 2}], ids=str)
@pytest.mark.wide(2)
def test_weights_may_lie_in_the_hosts_memory(axes, tmp_path):
    model, params, logits_of = language_model("llama")
    live = ap.Generator(model, on_host(params), ap.make_mesh(**axes), max_length=LENGTH)
    ap.export(live, path=tmp_path / "generator")
    for generator in live, ap.load_exported(tmp_path / "generator"):
        found = ap.generate(generator, PROMPTS[:1], max_new_tokens=NEW)
        assert [list(row) for row in found] == without_cache(logits_of, PROMPTS[:1])
