"""Saves that go wrong in one of two processes. The argument is a folder."""

import contextlib
import resource
import signal
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import optax

import autopar as ap

root, index, mesh = Path(sys.argv[1]), jax.process_index(), ap.make_mesh(fsdp=2)
data = np.random.default_rng(0).random((2, 1 << 16), np.float32)
tree = {"w": ap.shard_tensor(data, mesh, [ap.Shard(0)])}


@contextlib.contextmanager
def case():
    try:
        yield
    except ap.CheckpointError as error:
        print("case", error)


with case():
    ap.save(root / f"host{index}", tree)

engine, batch = ap.Engine(lambda w, b: (b @ w).mean(), optax.sgd(1.0), mesh), np.ones((2, 2), "f")
with case():
    options = {"checkpoint_dir": root / f"run{index}", "callbacks": [lambda *_: sys.exit("a step")]}
    engine.fit(engine.init(np.ones(2, "f"), batch), [batch], **options)

ap.save(root / "c", tree)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, limits[1]) if index else limits)
with case():
    ap.save(root / "c", tree)
resource.setrlimit(resource.RLIMIT_FSIZE, limits)

with case(), mock.patch("autopar.checkpoints.folder.replace", side_effect=OSError("no rename")):
    ap.save(root / "c", tree)

assert (ap.gather(ap.restore(root / "c", tree))["w"] == data).all()
if index == 0:
    file = max((root / "c/ocdbt.process_1/d").iterdir(), key=lambda path: path.stat().st_size)
    file.write_bytes(file.read_bytes()[::-1])
ap.save(root / "d", tree)
with case():
    ap.restore(root / "c", tree)
