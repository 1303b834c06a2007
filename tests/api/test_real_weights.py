"""Fine-tuning downloaded models, beside one device."""

import numpy as np
import pytest

from tests.oracle import run_script

pytestmark = pytest.mark.slow


def test_distilgpt2_follows_one_device_for_20_steps():
    script = """
        from examples import demo
        demo.main(["--model", "distilbert/distilgpt2", "--steps", "20"])
    """
    assert "The losses agree at every step" in run_script(script, timeout=1800)


def test_smollm2_follows_one_device_on_four_stages():
    script = """
        import itertools, jax, optax, autopar as ap
        from examples.text import Batches, builtin_text
        from models.hub import load_tokenizer
        from models.llama import load_llama
        from tests.oracle import parallel, training

        ap.simulate_devices(4)
        name, tx = "HuggingFaceTB/SmolLM2-135M", optax.adamw(5e-5)
        model, params = load_llama(name)
        params = ap.gather(params)
        batches = Batches(load_tokenizer(name).encode(builtin_text()), "the text", 4, 64)

        def loss_fn(params, batch):
            logits = model.apply({"params": params}, batch["tokens"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()

        fn = training(tx, loss_fn)
        for step in parallel(fn, 4, donate=(0, 1), pp=4), jax.jit(fn, donate_argnums=(0, 1)):
            state = params, tx.init(params)
            for batch in list(itertools.islice(batches, 2)) * 5:
                *state, loss = step(*state, batch)
                print(float(loss))
    """
    ours, theirs = np.array(run_script(script, timeout=1800).split(), float).reshape(2, -1)
    print(f"{ours[0]:.3f} to {ours[-2]:.3f}, within {np.abs(ours / theirs - 1).max():.1e}")
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-2] < ours[0]
