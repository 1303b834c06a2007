"""`Generator`: a language model laid out for generation, live or from an artifact."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax

from autopar.errors import ArgumentError, ExportError, GenerationError, require_count
from autopar.layout.constraint import Layout
from autopar.layout.mesh import (
    BATCH_AXES,
    PIPELINE_AXIS,
    ProcessMesh,
    as_mesh,
    make_mesh,
    require_devices,
    role_size,
)
from autopar.options.strategy import Strategy, as_strategy
from autopar.report.plan import Plan
from autopar.runtime.executable import Sizes
from autopar.runtime.runner import Runner
from autopar.serving.decoder import BATCH, CHUNK, LENGTH, Decoder
from autopar.serving.dimensions import Buckets
from autopar.serving.runner import BoundRunner, Resident

# Prompts go through in chunks. Longer ones add little speed, and their scores need room.
_SHORTEST, _LONGEST_CHUNK = 16, 256


class DecodePhase(NamedTuple):
    """Prefill or decoding. `run` takes the cache's leaves, the tokens and their starts."""

    runner: Runner
    run: Callable[..., list[jax.Array]]


class Generator:
    """A language model on a mesh, for `generate` and `export`.

    The model needs two methods:

    - `cache_shapes(batch_size, length)` gives a pytree of `jax.ShapeDtypeStruct`s. The cache starts
      as zeros, and holds every position: it is no ring and no recurrent state.
    - `decode(params, cache, tokens, start)` gives `(logits, cache)`. Row i of `tokens` stands at
      the positions from `start[i]` on. It overwrites those in the cache, and no position may see a
      later one. The logits have the shape `(batch, tokens, vocabulary)`.

    Args:
        model: Such an object.
        params: Its weights. An NNX or Equinox model holds its own, and its `decode` takes none.
        mesh: The devices, or by default the first one.
        max_length: The most tokens of a prompt and its answer together.
        strategy: `pipeline.generation_batch_size`, the cuts, and the build strategy.
        shardings: As for `parallelize`, over paths that start with `params` or `cache`.
        quantize: `"int8"` keeps the weights of matmuls as int8, with a scale for each channel.

    Attributes:
        mesh: The devices.
        max_length: As given.
    """

    def __init__(
        self,
        model: Any,
        params: Any = None,
        mesh: ProcessMesh | jax.sharding.Mesh | None = None,
        *,
        max_length: int,
        strategy: Strategy | Mapping[str, Any] | None = None,
        shardings: Mapping[str, Layout] | None = None,
        quantize: str | None = None,
    ) -> None:
        require_count("max_length", max_length, GenerationError)
        if isinstance(params, ProcessMesh | jax.sharding.Mesh):
            raise ArgumentError("The second argument is for the weights. Write mesh=... instead.")
        own, strategy = make_mesh(dp=1) if mesh is None else as_mesh(mesh), as_strategy(strategy)
        decoder = Decoder(model, params, own, strategy, shardings, quantize, int(max_length))
        each = strategy.pipeline.generation_batch_size
        is_grouped = each > 1 or role_size(own, PIPELINE_AXIS) > 1
        self._start(decoder, own, int(max_length), int(each) if is_grouped else None, {})

    def _start(
        self, source: Any, mesh: ProcessMesh, max_length: int, each: int | None, buckets: Buckets
    ) -> None:
        """Sets up a live or a loaded generator.

        `source` gives the executables and the weights. `each` is a replica's rows in one
        micro-batch, or `None` to take all the prompts at once.
        """
        self.mesh, self.max_length = mesh, max_length
        self._source, self._each, self._buckets = source, each, buckets
        self._phases: dict[Hashable, DecodePhase] = {}
        self._resident = Resident()

    def plan(self) -> Plan:
        """What decoding one token for one micro-batch does, with the longest cache."""
        sizes = self._sizes(1, 1, self.max_length)
        return self._decoder("a plan").planned({k: sizes[k] for k in (BATCH, LENGTH)}).plan

    def _decoder(self, purpose: str) -> Decoder:
        if not isinstance(self._source, Decoder):
            raise ExportError(f"This Generator was loaded, so it lacks the source for {purpose}.")
        return self._source

    def _sizes(self, sequences: int, longest: int, total: int) -> Sizes:
        """The batch, chunk and cache sizes for a request, rounded up so that few are compiled.

        `longest` is the length of the longest prompt, and `total` the most with its new tokens.
        """
        replicas = role_size(self.mesh, *BATCH_AXES)
        sizes = {
            BATCH: replicas * (self._each or -(-sequences // replicas)),
            CHUNK: min(_rounded(longest - 1), _LONGEST_CHUNK),
            LENGTH: min(_rounded(total), self.max_length),
        }
        for name, options in self._buckets.items():
            least = total if name == LENGTH else sizes[name]
            sizes[name] = next((size for size in options if size >= least), options[-1])
        return sizes | {CHUNK: min(sizes[CHUNK], sizes[LENGTH])}

    def _phase(self, sizes: Sizes) -> DecodePhase:
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in self._source.weights.values()):
            raise GenerationError(
                "The Generator's weights have been deleted, most likely by donation to a training "
                "step. Make a new one from what that step returned."
            )
        if (key := tuple(sorted(sizes.items()))) not in self._phases:
            require_devices(self.mesh)
            runner = Runner(self._source.executable(sizes), sizes)
            bound = BoundRunner(runner, self._source.weights, self._resident)
            self._phases[key] = DecodePhase(runner, bound)
        return self._phases[key]


def _rounded(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _SHORTEST)
