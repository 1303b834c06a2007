"""Every pair that Paddle was asked about works, and sends no more than its function would."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import autopar as ap
from tests.oracle import paragraphs
from tests.resharding.pieces import assert_holds, run, scatter

SHAPE = (8, 8)
PLACEMENTS = {"R": ap.Replicate(), "S0": ap.Shard(0), "S1": ap.Shard(1), "P": ap.Partial()}
PLACEMENTS["Pmax"] = ap.Partial("max")
GROUPS = dict(paragraphs(Path(__file__).with_name("paddle_choices.txt")))


def attr(mesh, text):
    return ap.TensorDistAttr.from_placements(mesh, [PLACEMENTS[p] for p in text], len(SHAPE))


def piece(mesh, placements):
    return math.prod(attr(mesh, placements).local_shape(SHAPE))


def sent_on_one_mesh(mesh, src, dst):
    """Paddle gathers the dimensions that change, reduces unwanted partial axes, then slices."""
    if len(src) == 1 and {*src, *dst} == {"S0", "S1"}:
        return piece(mesh, src) * (mesh.size - 1)
    now, sent = list(src), 0
    for dim in ("S1", "S0"):
        if [p == dim for p in now] != [p == dim for p in dst]:
            for axis in (axis for axis, p in enumerate(src) if p == dim):
                sent += piece(mesh, now) * (mesh.shape[axis] - 1)
                now[axis] = "R"
    for axis, count in enumerate(mesh.shape):
        if now[axis].startswith("P") and dst[axis] != now[axis]:
            scatters = dst[axis].startswith("S")
            sent += piece(mesh, now) * (count - 1) / count * (1 if scatters else 2)
            now[axis] = dst[axis] if scatters else "R"
    return sent * mesh.size


def sent_by_paddle(func, source, src, target, dst):
    """The elements that all the devices send together."""
    if func == "GlobalToSubMesh":
        return sent_on_one_mesh(source, src, ["R"] * len(src))
    if func == "SubToGlobalMesh":
        return piece(source, src) * (target.size - source.size)
    crossing = piece(source, src) * source.size if source != target else 0
    return crossing + sent_on_one_mesh(target, src, dst)


def test_all_the_pairs_are_here():
    assert sum(map(len, GROUPS.values())) == 244


@pytest.mark.parametrize("meshes", GROUPS)
@pytest.mark.wide(6)
def test_pairs(meshes):
    source, target = (ap.ProcessMesh(json.loads(ids)) for ids in meshes.split())
    rng, whole = np.random.default_rng(0), np.arange(64, dtype=np.float32).reshape(SHAPE)
    for case in GROUPS[meshes]:
        layouts, func = case.split(":")
        src, dst = (text.split(",") for text in layouts.split(">"))
        first, last = attr(source, src), attr(target, dst)
        assert_holds(run(scatter(whole, first, rng), first, last, SHAPE), last, whole)
        if func:
            sent = ap.choose_reshard_func(first, last, SHAPE).sent
            assert sent <= sent_by_paddle(func, source, src, target, dst), case
