"""Renders a conversation with a model's chat template, and finds the tokens of its answers."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from examples.text import TextError
from models import hub

Messages = Sequence[dict[str, Any]]
# Private-use characters, which no answer starts or ends with.
_MARK = "\U0010fffd\U0010fffc"


class Format:
    """How a model wants its text: the tokenizer, its end token and its chat template."""

    def __init__(self, model: hub.Source) -> None:
        self.tokenizer, self._model = hub.load_tokenizer(model), model
        config = json.loads(_optional(model, "tokenizer_config.json") or "{}")
        tokens = {
            k: x for k, x in config.items() if k.endswith("_token") and isinstance(x, str | dict)
        }
        self._tokens = {k: x["content"] if isinstance(x, dict) else x for k, x in tokens.items()}
        self.end = self.tokenizer.encode(self._tokens.get("eos_token", ""), special=False)
        source = _optional(model, "chat_template.jinja") or config.get("chat_template")
        if isinstance(source, list):
            source = next((x["template"] for x in source if x["name"] == "default"), None)
        self._template = source and _compile(source)

    def prompt(self, messages: Messages) -> list[int]:
        """The tokens after which the model is to answer."""
        return self._encode(self._render(messages, add_generation_prompt=True))

    def conversation(self, messages: Messages) -> tuple[list[int], list[range]]:
        """The tokens, and where each answer is among them, with the token that ends its turn."""
        text = self._render(messages)
        tokens, answers = self._encode(text), []
        for start, end in self._answers(messages, text):
            first, last = (_shared(self._encode(text[:n]), tokens) for n in (start, end))
            # Some templates put a space before the end token.
            last += next((n for n in (0, 1) if tokens[last + n : last + n + 1] == self.end), 0)
            answers.append(range(first, min(last + 1, len(tokens))))
        return tokens, answers

    def _answers(self, messages: Messages, text: str) -> Iterator[tuple[int, int]]:
        """An answer is the part of the text that changes with it, whatever the template."""
        for i, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight") != 0:
                other = self._render(
                    [*messages[:i], message | {"content": _MARK}, *messages[i + 1 :]]
                )
                start = _shared(text, other)
                yield start, len(text) - _shared(text[start:][::-1], other[start:][::-1])

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, special=False)  # The template has any start token.

    def _render(self, messages: Messages, add_generation_prompt: bool = False) -> str:
        import jinja2

        if not self._template:
            raise TextError(
                f'{self._model} has no chat template. Use an instruction-tuned model, or "text".'
            )
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=add_generation_prompt, **self._tokens
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise TextError(f"the model's chat template refuses it: {error}") from None


def _shared(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest common start."""
    differing = (i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differing, min(len(a), len(b)))


def _optional(model: hub.Source, name: str) -> str | None:
    try:
        return hub.find_file(model, name).read_text("utf-8-sig")
    except FileNotFoundError:
        return None


def _compile(source: str) -> Any:
    """A template is code from the model's publisher, so it runs in Jinja's sandbox.

    It is not told the date, which would change the batches of a run that resumes a day later.
    """
    import jinja2.sandbox

    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **options: json.dumps(
        x, ensure_ascii=False, **options
    )
    # These tags mark the answers for transformers, and change no text.
    for tag, plain in ("generation", "if true"), ("endgeneration", "endif"):
        source = re.sub(rf"(\{{%-?\s*){tag}(\s*-?%\}})", rf"\1{plain}\2", source)
    try:
        return environment.from_string(source, {"raise_exception": refuse})
    except jinja2.TemplateSyntaxError as error:
        raise hub.CheckpointError(f"The model's chat template cannot be read: {error}") from None
