"""The torchax example. It needs the extra `torch`, and is skipped without it."""

import importlib.util
import json
import re

import pytest

from tests.models import checkpoints
from tests.oracle import run_script

# Importing torchax changes JAX's settings, so each test has a process of its own.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("torchax"), reason="needs torchax"),
]


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gpt2"])
def test_loss_matches_torch_and_gradients_match_one_device(name, tmp_path):
    (checkpoints.FAMILIES | checkpoints.TINY)[name]().write(tmp_path)
    run_script(f"""
        import jax, numpy as np, torch, transformers
        import autopar as ap
        from examples.torch_model import load
        from tests.oracle import assert_exact, gradient_step

        ap.simulate_devices(8)
        batch = np.random.default_rng(0).integers(0, 11, (4, 8), np.int32)
        module = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
        tokens = torch.tensor(batch).long()
        expected = module(tokens, labels=tokens).loss.item()

        loss_fn, params = load({str(tmp_path)!r})
        assert len(params) == len(list(module.parameters()))
        np.testing.assert_allclose(jax.jit(loss_fn)(params, batch), expected, rtol=1e-5)
        assert_exact(gradient_step(loss_fn), params, batch, micro=2, pp=2, dp=2, tp=2)
    """)


def test_it_trains_and_its_plan_speaks_of_the_model(tmp_path):
    checkpoints.llama3().write(tmp_path)
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate("etaoins ")}, "merges": []}
    saved = {"version": "1.0", "added_tokens": [], "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    arguments = ["--model", str(tmp_path), "--mesh", "pp=2,dp=2", "--steps", "3"]
    printed = run_script(f"from examples.torch_model import main; main({arguments})")
    first, _, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first
    assert "layers_0" in printed and "linear" not in printed
    assert "modeling_llama.py:" in printed
    assert not re.search(r"\btorch(ax)?/", printed)
