"""The serving example, beside `transformers`."""

import pytest

from models.hub import load_tokenizer
from tests.oracle import run_script

# The greedy tokens of transformers 5.27.1 on torch 2.13.0, in float32.
PROMPT = "What is the capital of France, and what is it known for?"
TOKENS = """
    504 3575 282 4649 314 7042 30 7042 314 1343 327 624 13329 22387 28 14739 28 284 2642 4679 28
    1285 260 414 46682 18669 28 5991 36462 5389 28 36702 29 52 513 20537 28 284 260 21271 367 12401
    300 13474 30 657 314 597 4248 327 624 7540 284 6546 6471 28 351 4248 1806 282 984 28 3657 28
"""


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tp=1", "tp=3", "pp=2,tp=3"])
def test_smollm2_answers_from_its_artifact_as_transformers_does(mesh, tmp_path):
    def run(*arguments):
        return run_script(f"from examples import serve; serve.main({arguments!r})", 900)

    run("export", str(tmp_path), "--mesh", mesh)
    expected = load_tokenizer(tmp_path).decode(list(map(int, TOKENS.split())))
    assert run("ask", str(tmp_path), PROMPT) == expected + "\n"
