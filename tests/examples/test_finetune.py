"""The fine-tuning example, on a tiny checkpoint."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import autopar as ap
from models import lora
from models.hub import CheckpointError
from models.llama import load_llama, save_llama
from tests.examples.test_documents import chat, lines, write_tokenizer
from tests.models import checkpoints
from tests.oracle import ROOT, assert_same, relative_error

TEXT = "a b c\nd e a b\n" * 20


@pytest.mark.parametrize("name", ["llama", "tied_llama"])
def test_saving_gives_the_tensors_that_were_loaded(tmp_path, name):
    original = checkpoints.TINY[name]()
    _, params = load_llama(original.write(tmp_path))
    save_llama(params, tmp_path / "copy", like=tmp_path)
    assert_same(load_file(tmp_path / "copy/model.safetensors"), original.tensors, 0)
    with pytest.raises(CheckpointError, match="holds the original model"):
        save_llama(params, tmp_path, like=tmp_path)


def finetune(folder, data, out, mesh, steps, *options):
    command = [sys.executable, "-m", "examples.finetune", folder / data, folder / out, *options]
    command += ["--model", folder, "--mesh", mesh, "--steps", steps]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_it_resumes_under_another_mesh_and_encoding(tmp_path):
    original = checkpoints.llama(tied=True)
    original.write(tmp_path)
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate("abcde \n")}, "merges": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))

    def run(data, out, mesh, steps):
        (tmp_path / "text").write_bytes(data)
        printed = finetune(tmp_path, "text", out, mesh, steps, "--length", "8", "--sample", "0")
        return printed, load_file(tmp_path / out / "model/model.safetensors")

    _, expected = run(TEXT.encode(), "unbroken", "dp=1", "4")
    run(TEXT.replace("\n", "\r\n").encode("utf-16"), "resumed", "pp=2", "2")
    out, found = run(TEXT.encode("utf-8-sig"), "resumed", "fsdp=2", "4")
    assert "Resuming after step 2" in out
    assert_same(found, expected)
    assert not any(np.array_equal(found[name], old) for name, old in original.tensors.items())


def test_lora_on_chats_resumes_and_writes_the_model_that_it_trained(tmp_path):
    checkpoints.llama(tied=True).write(tmp_path)
    write_tokenizer(tmp_path)
    rows = [chat(a + b, b + "ee" + a) for a in "abcd" for b in "abcd"]
    (tmp_path / "chat.jsonl").write_text(lines(*rows))
    options = ["--lora", "--rank", "2", "--length", "24", "--save-every", "2", "--held-out", "0.2"]
    finetune(tmp_path, "chat.jsonl", "run", "pp=2,dp=2", "2", *options)
    out = finetune(tmp_path, "chat.jsonl", "run", "fsdp=4", "4", *options)
    assert "Resuming after step 2" in out and "A sample:\nU" in out
    logged = (tmp_path / "run/checkpoints/autopar_metrics.jsonl").read_text().splitlines()
    losses = [x["eval/loss"] for x in map(json.loads, logged) if "eval/loss" in x]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)

    state = ap.restore(tmp_path / "run/checkpoints/step_00000004")
    (model, merged), tokens = load_llama(tmp_path / "run/model"), np.arange(8)[None]
    with lora.adapted(state["params"]["lora"]):
        expected = model.apply({"params": state["model_state"]["base"]}, tokens)
    assert_same(model.apply({"params": merged}, tokens), expected)
    assert relative_error(model.apply({"params": load_llama(tmp_path)[1]}, tokens), expected) > 1e-4
