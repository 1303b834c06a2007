"""Against transformers itself, where it is installed. The other tests use its recorded logits."""

import numpy as np
import pytest

from models.llama import load_llama, save_llama
from tests.models.checkpoints import FAMILIES, LONG_TOKENS, SEGMENTS, gemma3
from tests.models.record import document_logits

pytestmark = pytest.mark.slow


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_agree(ours, theirs):
    model, params = load_llama(ours)
    logits = np.asarray(model.apply({"params": params}, LONG_TOKENS, segments=SEGMENTS))
    expected = document_logits(theirs)
    print(f"Largest difference: {np.abs(logits[SEGMENTS != 0] - expected).max():.1e}")
    np.testing.assert_allclose(logits[SEGMENTS != 0], expected, atol=2e-5)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_reads_what_the_other_saves(name, transformers, tmp_path):
    original = FAMILIES[name]().write(tmp_path)
    transformers.AutoModelForCausalLM.from_pretrained(original).save_pretrained(tmp_path / "theirs")
    assert_agree(tmp_path / "theirs", original)
    for size in (10_000, 10**6):
        save_llama(load_llama(original)[1], tmp_path / "ours", original, max_shard_bytes=size)
        assert_agree(original, tmp_path / "ours")


def test_a_mistral_whose_layers_alternate(transformers, tmp_path):
    checkpoint = FAMILIES["mistral"]()
    checkpoint.config["layer_types"] = ["full_attention", "sliding_attention"]
    assert_agree(checkpoint.write(tmp_path), tmp_path)


def test_a_gemma_that_also_sees(transformers, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=gemma3().config | {"initializer_range": 0.15},
        vision_config=vision,
        mm_tokens_per_image=4,
    )
    transformers.set_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_agree(tmp_path, tmp_path)
    save_llama(load_llama(tmp_path)[1], tmp_path / "text", tmp_path)
    assert_agree(tmp_path, tmp_path / "text")
