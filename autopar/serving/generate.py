"""`generate`: the loop that feeds micro-batches of sequences through a `Generator`."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

import jax
import numpy as np

from autopar.errors import ArgumentError, GenerationError, NonFiniteError, require_count
from autopar.ir import compat
from autopar.layout.attrs import across_stages, on_mesh
from autopar.layout.mesh import PIPELINE_AXIS, role_size
from autopar.runtime.arrays import sharding_of
from autopar.runtime.shards import to_host, with_zeros
from autopar.serving.decoder import BATCH, CHUNK, LENGTH
from autopar.serving.generator import Generator
from autopar.serving.sampling import NOT_FINITE, Sampling


def generate(
    generator: Generator,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int | None = None,
    *,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_tokens: int | Sequence[int] | None = None,
    seed: int = 0,
    stream: bool = False,
) -> Any:
    """Continues each prompt. With no `temperature`, `top_k` or `top_p`, it takes the best token.

    Args:
        generator: A `Generator`, live or from `load_exported`.
        prompts: Sequences of token ids, of any lengths.
        max_new_tokens: The most tokens to add to each. The default is what `max_length` leaves.
        temperature: What the logits are divided by. 0 takes the best token.
        top_k: Only this many of the best tokens are drawn from.
        top_p: Of those, only the fewest that have this much of the probability.
        stop_tokens: Tokens that end a sequence, of which they are then the last.
        seed: With a prompt's position among `prompts`, it decides the draws.
        stream: Whether to give each token as soon as it exists.

    Returns:
        A list of new tokens for each prompt. With `stream`, an iterator over pairs of a prompt's
        position and its next token.
    """
    if not isinstance(generator, Generator):
        raise ArgumentError(
            f"generate needs a Generator, but got a {type(generator).__name__}. Wrap the model, as "
            "in ap.Generator(model, params, max_length=512), or load an exported one."
        )
    sampling, rows = Sampling(temperature, top_k, top_p), _read_prompts(prompts)
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise GenerationError(f"seed must be an integer from 0 to 2**32 - 1, but is {seed!r}.")
    budgets = _budgets(rows, max_new_tokens, generator.max_length)
    stops = _ids("stop_tokens", np.atleast_1d(_listed(stop_tokens)))
    events = iter(_Loop(generator, rows, budgets, sampling, seed, stops) if rows else ())
    if stream:
        return events
    answers: list[list[int]] = [[] for _ in rows]
    for sequence, token in events:
        answers[sequence].append(token)
    return answers


def _listed(given: Any) -> Any:
    if given is None:
        return ()
    return sorted(given) if isinstance(given, set | frozenset) else given


def _ids(name: str, given: Any) -> np.ndarray:
    ids = np.asarray(given)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise GenerationError(f"{name} must be a list of token ids, but is {given!r}.")
    return ids


def _read_prompts(prompts: Any) -> list[np.ndarray]:
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise GenerationError(f"prompts must be lists of token ids, not {prompts!r}. Tokenize it.")
    rows = list(np.asarray(prompts) if isinstance(prompts, jax.Array) else prompts)
    if rows and isinstance(rows[0], Integral):
        raise GenerationError("prompts must be a list of prompts. For just one, pass [prompt].")
    return [_ids(f"prompts[{i}]", row) for i, row in enumerate(rows)]


def _budgets(rows: Sequence[np.ndarray], asked: int | None, max_length: int) -> list[int]:
    """The most new tokens for each prompt."""
    if asked is not None:
        require_count("max_new_tokens", asked, GenerationError)
    for i, row in enumerate(rows):
        if not len(row):
            raise GenerationError(f"prompts[{i}] is empty. Give it the model's start token.")
        if len(row) + (asked or 1) > max_length:
            fewer = f"ask for at most {max_length - len(row)}, " if len(row) < max_length else ""
            raise GenerationError(
                f"prompts[{i}] has {len(row)} tokens, so with {asked or 1} new it is longer than "
                f"the cache, which holds {max_length}. Shorten it, {fewer}or make the Generator "
                "with a larger max_length."
            )
    return [int(asked or max_length - len(row)) for row in rows]


class _Group:
    """A micro-batch of sequences, with its cache. Spare rows repeat the last sequence.

    Attributes:
        left: The new tokens that each row may still have.
        tokens: The newest token of each row, which the devices may still be computing.
    """

    def __init__(self, sequences: Sequence[int], size: int, budgets: Sequence[int]) -> None:
        spare = size - len(sequences)
        self.sequences = np.array([*sequences, *[sequences[-1]] * spare], np.uint32)
        self.left = [*(budgets[i] for i in sequences), *[0] * spare]
        self.steps = 0
        self.cache: list[jax.Array] = []
        self.tokens: Any = None


class _Loop:
    """Takes the micro-batches in turn, and queues each one's next step before reading its tokens.

    So each stage has another micro-batch to work on while one is on the later stages.
    """

    def __init__(
        self,
        generator: Generator,
        prompts: Sequence[np.ndarray],
        budgets: Sequence[int],
        sampling: Sampling,
        seed: int,
        stops: np.ndarray,
    ) -> None:
        self._prompts, self._budgets = prompts, budgets
        self._seed, self._stops = seed, {*stops.tolist()}
        self._lengths = lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        longest, total = int(lengths.max()), int(max(lengths + budgets))
        self._sizes = generator._sizes(len(prompts), longest, total)
        self._decode = generator._phase({name: self._sizes[name] for name in (BATCH, LENGTH)})
        executable = self._decode.runner.executable
        logits = executable.buffers[executable.results[-1][0]]
        named = {f"prompts[{i}]": prompt for i, prompt in enumerate(prompts)}
        _require_in_vocabulary({**named, "stop_tokens": stops}, logits.value.shape[-1])
        self._prefill = generator._phase(self._sizes) if longest > 1 else None
        # Tokens are sampled in the layout that the first stage reads, so sending them never waits.
        *_, own, _ = executable.arguments[: len(executable.arguments) - len(executable.constants)]
        tokens = executable.buffers[own[0]]
        ends = across_stages([executable.buffers[i].attr for i in executable.results[-1]])
        self._sample = sampling.sampler(sharding_of(on_mesh(tokens.attr, ends.mesh)))
        self._most_groups = 2 * role_size(generator.mesh, PIPELINE_AXIS) - 1

    def __iter__(self) -> Iterator[tuple[int, int]]:
        size, order = self._sizes[BATCH], np.argsort(self._lengths, kind="stable").tolist()
        waiting = collections.deque(order[i : i + size] for i in range(0, len(order), size))
        active = collections.deque[_Group]()
        while waiting or active:
            with compat.no_ambient_mesh(), jax.disable_jit(False):
                while waiting and len(active) < self._most_groups:
                    active.append(self._started(_Group(waiting.popleft(), size, self._budgets)))
                group = active.popleft()
                tokens, step = group.tokens, group.steps
                if max(group.left) > 1:
                    self._step(group)
                ready = to_host(tokens)[:, 0].tolist()
            yield from self._events(group, ready, step)
            if any(group.left):
                active.append(group)

    def _events(self, group: _Group, tokens: Sequence[int], step: int) -> Iterator[tuple[int, int]]:
        for row, (sequence, token) in enumerate(zip(group.sequences.tolist(), tokens, strict=True)):
            if group.left[row] and token == NOT_FINITE:
                raise NonFiniteError(
                    f"The logits for new token {step} of prompts[{sequence}] are not finite. Check "
                    "the weights, or compute in bfloat16 or float32.",
                    step,
                )
            if group.left[row]:
                group.left[row] = 0 if token in self._stops else group.left[row] - 1
                yield sequence, token

    def _started(self, group: _Group) -> _Group:
        """Fills the cache with all but each prompt's last token, which is the first to decode.

        Shorter prompts end in padding, which decoding overwrites before anything can see it.
        """
        size, chunk, length = (self._sizes[name] for name in (BATCH, CHUNK, LENGTH))
        tokens, ends = np.zeros((size, length), np.int32), self._lengths[group.sequences] - 1
        for row, sequence in enumerate(group.sequences):
            tokens[row, : ends[row] + 1] = self._prompts[sequence]
        group.cache = self._empty_cache()
        for start in (min(start, length - chunk) for start in range(0, ends.max(), chunk)):
            assert self._prefill
            part, starts = tokens[:, start : start + chunk], np.full(size, start, np.int32)
            group.cache = self._prefill.run(*group.cache, part, starts)
        group.tokens = tokens[np.arange(size), ends, None]
        self._step(group)
        return group

    def _empty_cache(self) -> list[jax.Array]:
        executable, cache = self._decode.runner.executable, []
        for parts in executable.results[:-1]:
            attr = across_stages([executable.buffers[i].attr for i in parts])
            like = executable.buffers[parts[0]]._replace(attr=attr).struct(self._sizes)
            cache.append(with_zeros(like, {}))
        return cache

    def _step(self, group: _Group) -> None:
        # A row that has ended goes on beside the others, but never past the cache.
        positions = self._lengths[group.sequences] - 1 + group.steps
        starts = np.minimum(positions, self._sizes[LENGTH] - 1)
        *group.cache, logits = self._decode.run(*group.cache, group.tokens, starts)
        numbers = np.uint32(self._seed), group.sequences, np.uint32(group.steps)
        group.tokens, group.steps = self._sample(logits, *numbers), group.steps + 1


def _require_in_vocabulary(lists: Mapping[str, np.ndarray], size: int) -> None:
    for name, ids in lists.items():
        if len(outside := ids[(ids < 0) | (ids >= size)]):
            raise GenerationError(
                f"{name} has the token {outside[0]}, but the model's ids run from 0 to {size - 1}. "
                "Use the model's own tokenizer."
            )
