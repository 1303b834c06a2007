"""A large Llama's step as experts write it by hand: FSDP under `jax.jit`, and GPipe."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.language_models import OPTIMIZER, llama
from models.llama import Layer, LlamaConfig


def _stacked_shapes(config: LlamaConfig) -> dict[str, Any]:
    shapes = dict(llama(config).shapes["params"])
    layers = [shapes.pop(f"layers_{i}") for i in range(config.depth)]
    stack = partial(jax.tree.map, lambda *leaves: jnp.stack(leaves))
    return shapes | {"layers": jax.eval_shape(stack, *layers)}


def _layers(
    config: LlamaConfig, stack: Any, x: jax.Array, constraint: Any = lambda x: x
) -> jax.Array:
    @partial(jax.checkpoint, prevent_cse=False)
    def layer(x: jax.Array, params: Any) -> tuple[jax.Array, None]:
        return constraint(Layer(config).apply({"params": params}, x)), None

    return lax.scan(layer, x, stack)[0]


def _loss(config: LlamaConfig, params: Any, x: jax.Array, targets: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    x = x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_eps)
    x = (x * params["norm"]["scale"]).astype(config.dtype)
    logits = (x @ params["lm_head"]["kernel"].astype(config.dtype)).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


def _compile(loss_fn: Any, shapes: Any, spec_of: Any, mesh: Mesh, batch: Any, rows: P) -> Any:
    def step(params: Any, opt_state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        return NamedSharding(mesh, spec_of(jax.tree_util.keystr(path), leaf) if leaf.ndim else P())

    state = shapes, jax.eval_shape(OPTIMIZER.init, shapes)
    layouts = jax.tree.map_with_path(sharding, state)
    jitted = jax.jit(
        step,
        in_shardings=(*layouts, NamedSharding(mesh, rows)),
        out_shardings=(*layouts, None),
        donate_argnums=(0, 1),
    )
    return jitted.lower(*state, batch).compile()


def fsdp(config: LlamaConfig, mesh: Mesh, batch: Any) -> jax.stages.Compiled:
    """A scan over rematerialised layers, with the activations pinned to the batch's split."""
    constraint = partial(lax.with_sharding_constraint, shardings=NamedSharding(mesh, P("fsdp")))

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        x = constraint(params["embed"]["embedding"].astype(config.dtype)[batch["tokens"]])
        return _loss(
            config, params, _layers(config, params["layers"], x, constraint), batch["targets"]
        )

    def spec_of(path: str, leaf: Any) -> P:
        return P(None, "fsdp") if "layers" in path else P("fsdp")

    return _compile(loss_fn, _stacked_shapes(config), spec_of, mesh, batch, P("fsdp"))


def gpipe(config: LlamaConfig, mesh: Mesh, batch: Any) -> jax.stages.Compiled:
    """Micro-batches of one sequence and rematerialised layers. XLA's partitioner handles tp."""
    last = mesh.shape["pp"] - 1

    @jax.shard_map(mesh=mesh, axis_names={"pp"}, in_specs=(P("pp"), P()), out_specs=P("pp"))
    def pipeline(stack: Any, inputs: jax.Array) -> jax.Array:
        def tick(received: jax.Array, time: jax.Array) -> tuple[jax.Array, jax.Array]:
            fed = inputs[jnp.minimum(time, len(inputs) - 1)]
            outputs = _layers(config, stack, jnp.where(lax.axis_index("pp") == 0, fed, received))
            return lax.ppermute(outputs, "pp", [(i, i + 1) for i in range(last)]), outputs

        empty = lax.pcast(jnp.zeros_like(inputs[0]), "pp", to="varying")
        return lax.scan(tick, empty, jnp.arange(len(inputs) + last))[1][None, last:]

    def loss_fn(params: Any, batch: Any) -> jax.Array:
        x = params["embed"]["embedding"].astype(config.dtype)[batch["tokens"]]
        return _loss(config, params, pipeline(params["layers"], x)[last], batch["targets"])

    def spec_of(path: str, leaf: Any) -> P:
        if "layers" not in path:  # The vocabulary is split over all the devices.
            return P(*(("pp", "tp") if n == config.vocab_size else None for n in leaf.shape))
        is_row = "o_proj" in path or "down_proj" in path
        return P("pp") if leaf.ndim == 2 else P("pp", "tp") if is_row else P("pp", None, "tp")

    return _compile(loss_fn, _stacked_shapes(config), spec_of, mesh, batch, P())
