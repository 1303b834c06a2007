"""Rewrite expected.json from transformers. Needs torch and transformers, but not JAX.

Run it from the repository root: python -m tests.models.record
"""

import json
import tempfile
from pathlib import Path

from tests.models.checkpoints import TINY, TOKENS

PROMPT = "The quick brown fox jumps over the lazy dog."
PUBLISHED = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


def main():
    import torch
    import transformers

    def logits(source, tokens):
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        with torch.no_grad():
            return model.eval()(torch.tensor(tokens)).logits.double().round(decimals=6)

    versions = f"transformers {transformers.__version__}, torch {torch.__version__}, float32"
    expected = {"produced_by": versions}
    for name, build in TINY.items():
        with tempfile.TemporaryDirectory() as folder:
            expected[name] = logits(build().write(Path(folder)), TOKENS)[:, -1].tolist()
    for name in PUBLISHED:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
        top, predicted = logits(name, [tokens])[0].max(-1)
        expected[name] = {"tokens": tokens, "predicted": predicted.tolist(), "top": top.tolist()}
    lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in expected.items())
    Path(__file__).with_name("expected.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
