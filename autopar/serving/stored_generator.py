"""A `Generator` in an artifact."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autopar.errors import ExportError
from autopar.runtime.executable import Executable, Sizes
from autopar.serving import dimensions
from autopar.serving.artifact import Artifact, Writer
from autopar.serving.decoder import BATCH, CHUNK, LENGTH, Decoder
from autopar.serving.generator import Generator
from autopar.serving.symbols import refusing_branches, symbols_for

GENERATOR = "generator"
_USUAL_CHUNK = 64


def export_generator(
    generator: Generator, folder: Path, given: Any, platforms: Sequence[str]
) -> None:
    decoder, most = generator._decoder("another export"), generator.max_length
    buckets = dimensions.read_buckets({} if given is None else given, (BATCH, CHUNK, LENGTH))
    if (longest := buckets.get(LENGTH, [most])[-1]) > most:
        raise ExportError(f"buckets has a length of {longest}, but max_length is {most}.")
    can_be_symbolic = decoder.can_be_symbolic and 1 not in buckets.get(CHUNK, ())
    if not (executables := _symbolic_executables(decoder, longest) if can_be_symbolic else []):
        usual = {BATCH: [generator._sizes(1, 1, 1)[BATCH]], CHUNK: [_USUAL_CHUNK], LENGTH: [most]}
        buckets = usual | dict(buckets)
        for sizes in dimensions.combinations({k: buckets[k] for k in (BATCH, LENGTH)}):
            chunks = sorted({min(chunk, sizes[LENGTH]) for chunk in buckets[CHUNK]})
            phases = sizes, *({**sizes, CHUNK: chunk} for chunk in chunks)
            with dimensions.naming_bucket(sizes):
                executables += [(decoder.executable(own), {}) for own in phases]
    with Writer(folder, generator.mesh, platforms) as writer:
        content = {
            "max_length": longest,
            "generation_batch_size": generator._each,
            "buckets": buckets,
            "weights": [writer.tensor(decoder.paths[i], x) for i, x in decoder.weights.items()],
            "scripts": [writer.executable(*pair) for pair in executables],
        }
        writer.commit(GENERATOR, content)


def _symbolic_executables(decoder: Decoder, longest: int) -> list[tuple[Executable, Sizes]]:
    """The executables for single tokens and for chunks, each with its symbols.

    Gives none if the model needs its sizes as numbers.
    """
    limits = f"{LENGTH} <= {longest}", f"{CHUNK} <= {LENGTH}", f"{CHUNK} >= 2"
    single = symbols_for((BATCH, LENGTH), limits[:1])
    chunked = symbols_for((BATCH, CHUNK, LENGTH), limits)
    try:
        with refusing_branches():
            found: Any = [(decoder.executable(x), x) for x in (single, chunked)]
    except Exception:  # If it is not about the symbols, the buckets raise it again.
        return []
    inputs = (own.buffers[i].value.shape for own, _ in found for (i,) in own.arguments)
    return found if {*dimensions.names_in(inputs)} <= {*chunked} else []


@dataclasses.dataclass(frozen=True)
class _Stored:
    """What an artifact has in place of a `Decoder`."""

    executables: Sequence[Executable]
    weights: Mapping[int, Any]

    def executable(self, sizes: Sizes) -> Executable:
        if not self.executables[0].sizes:
            return self.executables[CHUNK in sizes]
        return next(executable for executable in self.executables if executable.sizes == sizes)


def load_generator(artifact: Artifact) -> Generator:
    manifest, generator = artifact.manifest, object.__new__(Generator)
    weights = {i: artifact.tensor(*stored) for i, stored in enumerate(manifest["weights"])}
    source = _Stored([artifact.executable(entry) for entry in manifest["scripts"]], weights)
    options = (manifest[key] for key in ("max_length", "generation_batch_size", "buckets"))
    generator._start(source, artifact.mesh, *options)
    return generator
