"""What needs a fresh process: starting JAX, and anything that could hang."""

import jax
import pytest

import autopar as ap
from tests.oracle import run_script


def test_simulating_devices_after_jax_has_started():
    assert jax.device_count() == 8
    ap.simulate_devices(8)
    with pytest.raises(ap.MeshError, match=r"already started, with 8 cpu device.*restart"):
        ap.simulate_devices(4)


def test_importing_starts_no_backend_and_loads_no_heavy_library():
    script = """
        import sys, jax, autopar as ap
        ap.simulate_devices(3)
        print(jax.device_count(), {"flax", "optax", "rich", "scipy.sparse"} & set(sys.modules))
    """
    assert run_script(script).strip() == "3 set()"


def test_many_steps_without_blocking_neither_hang_nor_leak():
    script = """
        import jax, autopar as ap
        from jax.sharding import PartitionSpec as P
        from tests.oracle import mlp, parallel, sgd_step

        ap.simulate_devices(8)
        params, batch = mlp(batch=64)
        step = parallel(sgd_step, 16, {"*.w": P(None, "tp")}, donate=0, pp=2, dp=2, tp=2)
        counts = []
        for i in range(60):
            params, loss = step(params, batch)
            counts.append(len(jax.live_arrays()))
        print(float(loss) < 1.1, counts[10] == counts[-1])
    """
    assert run_script(script).strip() == "True True"


def test_a_call_returns_before_its_jobs_finish():
    script = """
        import os, jax, jax.numpy as jnp, autopar as ap
        from tests.oracle import mlp, mlp_apply, parallel

        def endless(params, batch):
            x = mlp_apply(params, batch["x"])
            return jax.lax.while_loop(lambda x: x.sum() < jnp.inf, jnp.sin, x)

        ap.simulate_devices(2)
        print(parallel(endless, pp=2)(*mlp()).is_ready(), flush=True)
        os._exit(0)
    """
    assert run_script(script, timeout=120).strip() == "False"


def test_donating_an_array_that_the_step_closes_over():
    script = """
        import jax.numpy as jnp, autopar as ap
        from tests.oracle import parallel

        ap.simulate_devices(2)
        first, x = jnp.ones((256, 256)), jnp.ones((2, 256))
        step = parallel(lambda w, batch: w + (batch @ first).mean(), donate=0, dp=2)
        print(step(step(first, x), x)[0, 0])
    """
    assert run_script(script).strip() == "513.0"
