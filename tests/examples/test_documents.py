"""Reading, tokenizing and packing the data of the fine-tuning example."""

import itertools
import json

import numpy as np
import pytest

from examples import documents
from examples.chat import Format
from examples.documents import Document
from examples.text import TextError

LETTERS = "abcde \n<>$U"
TURNS = "{% for m in messages %}{{ '<' if m.role == 'assistant' else 'U' }}"
END = "{{ eos_token }}\n{% endfor %}{{ '<' if add_generation_prompt }}"
TEMPLATE = TURNS + "{{ m.content | trim }}" + END


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return {"messages": [{"role": next(roles), "content": text} for text in contents]}


def write_tokenizer(folder, template=TEMPLATE):
    model = {"type": "BPE", "vocab": {c: i for i, c in enumerate(LETTERS)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    config = {"eos_token": {"content": "$"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def read(folder, text, template=TEMPLATE, name="data.jsonl"):
    """Each document's text, with `_` for the tokens that do not count."""
    write_tokenizer(folder, template)
    (path := folder / name).write_bytes(text.encode())
    found = documents.tokenize(path, documents.read_rows(path), Format(folder))
    return ["".join(LETTERS[t] if c else "_" for t, c in zip(*x[:2], strict=True)) for x in found]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_only_answers_count_with_the_tokens_that_end_them(tmp_path):
    rows = lines(chat("ab", " ab ", "c", "dd"), {"text": "abc", "id": 3})
    assert read(tmp_path, rows) == ["______ab$______dd$_", "abc$"]


def test_a_template_that_treats_the_last_answer_apart(tmp_path):
    template = TURNS + "{{ '>>' if loop.last and m.role == 'assistant' }}{{ m.content }}" + END
    assert read(tmp_path, lines(chat("a", "b", "c", "d")), template) == ["_____b$________d$_"]


@pytest.mark.parametrize("name", ["data.jsonl", "data.txt"])
@pytest.mark.parametrize("clean", [lines(chat("a", "b"), {"text": "c"}), "ab\n cd\n"])
def test_marks_line_ends_and_empty_lines_change_nothing(tmp_path, clean, name):
    name = name if clean.startswith("{") else "book.txt"
    messy = "\ufeff\r\n" + clean.replace("\n", "\r\n \r\n\r\n").rstrip()
    assert read(tmp_path, messy, name=name) == read(tmp_path, clean, name=name)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "a",}', "no JSON .*column"),
        ('{"prompt": "a"}', 'needs "text" or "messages", but this one has "prompt"'),
        ("3", "is no object"),
        ('{"text": null}', "must be a string, but is null"),
        ('{"text": "\\ud83d"}', "half of a surrogate pair"),
        ('{"messages": "a"}', "must be a list"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', 'message 1 has the role "gpt"'),
        (json.dumps(chat("a", ["b"])), '"content" of message 2'),
        (json.dumps(chat("a")), "nothing to learn"),
        (json.dumps(chat("a", "b", "c")), "template refuses it: too long"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, message):
    template = "{{ raise_exception('too long') if messages[2] }}" + TEMPLATE
    with pytest.raises(TextError, match=rf"data\.jsonl, line 3: .*{message}"):
        read(tmp_path, lines(chat("a", "b")) + "\n" + row, template)


def test_files_and_models_that_do_not_serve(tmp_path):
    for text, template, message in [
        ("\n", TEMPLATE, "is empty"),
        (lines(chat("a", "b")), None, "has no chat template"),
    ]:
        with pytest.raises(TextError, match=message):
            read(tmp_path, text, template)


def test_other_json_files(tmp_path):
    assert read(tmp_path, json.dumps([{"text": "ab"}], indent=1), name="a.json") == ["ab$"]
    with pytest.raises(TextError, match="line 1: this is no JSON"):
        read(tmp_path, "{\n" + lines({"text": "a"}), name="a.json")
    with pytest.warns(UserWarning, match="counts as plain text"):
        read(tmp_path, lines({"prompt": "a"}), name="a.json")


def test_a_space_before_the_end_token_generation_tags_and_weights(tmp_path):
    template = TURNS + "{% generation %}{{ m.content }}{%- endgeneration %} " + END
    (row := chat("a", "b", "c", "d"))["messages"][1]["weight"] = 0
    template = template.replace("%} {{", "%}{{ ' ' }}{{")
    assert read(tmp_path, lines(row), template) == [16 * "_" + "d $_"]


def test_every_target_is_trained_on_or_held_out_once():
    random, numbers = np.random.default_rng(0), itertools.count(1)
    found = []
    for size in random.integers(2, 40, 50):
        tokens = np.array([*itertools.islice(numbers, size)])
        found.append(Document(tokens, tokens % 3 > 0, []))
    parts = [documents.pack(part, 16) for part in documents.hold_out(found, 16, 0.1)]
    targets = [{*x["targets"][x["counts"] > 0]} for x in parts]
    assert sum(x["counts"].sum() for x in parts) == sum(x.counts[1:].sum() for x in found)
    assert sum(bool({*x.tokens} & targets[1]) for x in found) == 5
    assert not any({*x.tokens} & targets[0] and {*x.tokens} & targets[1] for x in found)
    tokens, following, segments = (parts[0][name] for name in ("tokens", "targets", "segments"))
    assert (following == tokens + 1)[segments > 0].all() and (segments > 0).mean() > 0.9
    is_within = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    assert (np.diff(tokens) == 1)[is_within].all()
    batches = documents.padded_batches(parts[1], 4)
    assert sum(batch["counts"].sum() for batch in batches) == parts[1]["counts"].sum()
