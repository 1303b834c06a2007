"""A `Generator` in an artifact."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autopar.errors import ExportError
from autopar.runtime.executable import Script, Sizes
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
    buckets = {} if given is None else dimensions.read_buckets(given, (BATCH, CHUNK, LENGTH))
    if (longest := buckets.get(LENGTH, [most])[-1]) > most:
        raise ExportError(f"buckets has a length of {longest}, but max_length is {most}.")
    can_be_symbolic = decoder.can_be_symbolic and 1 not in buckets.get(CHUNK, ())
    if not (scripts := _symbolic_scripts(decoder, longest) if can_be_symbolic else []):
        usual = {BATCH: [generator._sizes(1, 1, 1)[BATCH]], CHUNK: [_USUAL_CHUNK], LENGTH: [most]}
        buckets = usual | dict(buckets)
        for sizes in dimensions.combinations({k: buckets[k] for k in (BATCH, LENGTH)}):
            chunks = sorted({min(chunk, sizes[LENGTH]) for chunk in buckets[CHUNK]})
            phases = sizes, *({**sizes, CHUNK: chunk} for chunk in chunks)
            with dimensions.naming_bucket(sizes):
                scripts += [(decoder.script(own), {}) for own in phases]
    with Writer(folder, generator.mesh, platforms) as writer:
        content = {
            "max_length": longest,
            "generation_batch_size": generator._each,
            "buckets": buckets,
            "weights": [writer.tensor(decoder.paths[i], x) for i, x in decoder.weights.items()],
            "scripts": [writer.script(*pair) for pair in scripts],
        }
        writer.commit(GENERATOR, content)


def _symbolic_scripts(decoder: Decoder, longest: int) -> list[tuple[Script, Mapping[str, Any]]]:
    """Those for single tokens and for chunks, or none if the model needs its sizes as numbers."""
    limits = f"{LENGTH} <= {longest}", f"{CHUNK} <= {LENGTH}", f"{CHUNK} >= 2"
    single = symbols_for((BATCH, LENGTH), limits[:1])
    chunked = symbols_for((BATCH, CHUNK, LENGTH), limits)
    try:
        with refusing_branches():
            found: Any = [(decoder.script(x), x) for x in (single, chunked)]
    except Exception:  # If it is not about the symbols, the buckets raise it again.
        return []
    inputs = (script.buffers[i].shape for script, _ in found for (i,) in script.arguments)
    return found if {*dimensions.names_in(inputs)} <= {*chunked} else []


@dataclasses.dataclass(frozen=True)
class _Stored:
    """What an artifact has in place of a `Decoder`."""

    scripts: Sequence[Script]
    weights: Mapping[int, Any]

    def script(self, sizes: Sizes) -> Script:
        if not self.scripts[0].sizes:
            return self.scripts[CHUNK in sizes]
        return next(script for script in self.scripts if script.sizes == sizes)


def load_generator(artifact: Artifact) -> Generator:
    manifest, generator = artifact.manifest, object.__new__(Generator)
    weights = {i: artifact.tensor(*stored) for i, stored in enumerate(manifest["weights"])}
    source = _Stored([artifact.script(entry) for entry in manifest["scripts"]], weights)
    options = (manifest[key] for key in ("max_length", "generation_batch_size", "buckets"))
    generator._start(source, artifact.mesh, *options)
    return generator
