"""Each primitive that JAX exports has a rule, or a reason here for having none."""

import jax
import jax.extend.core.primitives

from autopar.ir import control_flow, inliner, refs
from autopar.rules import registry

REASONS = {
    "It exists only inside a user's own shard_map, which runs whole": """
        all_gather all_to_all axis_index pmax pmin ppermute psum psum_invariant ragged_all_to_all
    """,
    "It has or orders side effects, which are refused by name": """
        after_all create_token dce_sink rng_uniform
    """,
    "Differentiation or tracing consumes it, so it is in no finished jaxpr": "custom_lin stage",
    "The backend defines its stream of bits, so a slice cannot be drawn alone": "rng_bit_generator",
}


def test_every_primitive_is_accounted_for():
    modules = jax.lax, jax.lax.linalg, jax.extend.core.primitives, jax.extend.random
    found = (value for module in modules for value in vars(module).values())
    primitives = {value.name for value in found if isinstance(value, jax.extend.core.Primitive)}
    read_away = {*inliner.CALLS, *inliner._IDENTITIES, *refs.ACCESSES}
    read_away |= {"custom_linear_solve", "remat2", "reshard", "sharding_constraint"}
    excused = {name for names in REASONS.values() for name in names.split()}
    assert len(primitives) > 150 and excused.isdisjoint(registry._registry)
    assert primitives - {*registry._registry, *read_away, *control_flow.READERS, *excused} == set()
