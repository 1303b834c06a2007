"""Rewrite expected.json from transformers. Needs torch and transformers, but not JAX.

Run it from the repository root: python -m tests.models.record
"""

import itertools
import json
import tempfile
from pathlib import Path

import numpy as np

from tests.models.checkpoints import FAMILIES, LONG_TOKENS, SEGMENTS, TINY, TOKENS

PROMPT = "The quick brown fox jumps over the lazy dog."
PUBLISHED = ["distilbert/distilgpt2", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]


def document_logits(folder):
    """The logits of each document in `LONG_TOKENS`, run alone, as `[real tokens, vocabulary]`."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    found = []
    for tokens, segments in zip(LONG_TOKENS, SEGMENTS, strict=True):
        for number, run in itertools.groupby(range(len(tokens)), segments.__getitem__):
            if number:
                with torch.no_grad():
                    found.append(model(torch.tensor(tokens[None, list(run)])).logits[0].numpy())
    return np.concatenate(found)


def sampled(logits):
    """One logit of each token, taking the vocabulary in turn. This keeps the record short."""
    rows = np.arange(len(logits))
    return logits[rows, rows % logits.shape[1]]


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
    for name, build in FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            found = sampled(document_logits(build().write(Path(folder))))
            expected[name] = found.astype(float).round(6).tolist()
    for name in PUBLISHED:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(PROMPT).input_ids
        top, predicted = logits(name, [tokens])[0].max(-1)
        expected[name] = {"tokens": tokens, "predicted": predicted.tolist(), "top": top.tolist()}
    lines = ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in expected.items())
    Path(__file__).with_name("expected.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
