"""Compares random programs with one device: `python -m tests.fuzz.run FIRST COUNT`."""

import argparse
import collections
import concurrent.futures
import faulthandler
import os
import re
import subprocess
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np

import autopar as ap
from autopar.compiler.spmd import collective_matmul
from autopar.ir import outlining
from autopar.rewrites.attention import blockwise
from benchmarks.hlo import unordered_collectives
from tests.compiling import start_devices
from tests.fuzz.cases import make_case
from tests.oracle import ROOT, assert_replicas_agree

GOOD = ("matched", "matched in float64", "refused")
SECONDS, PER_PROCESS = 180, 25


def worst_error(case, flags=None):
    """Relative to each leaf, or for one whose terms cancel, to a thousandth of the largest."""
    expected = jax.jit(case.fn)(*case.args)
    step = ap.parallelize(case.fn, **case.options)
    if flags is not None:
        plan = step.plan(*case.args)
        flags.update(rewrite.flag for rewrite in plan.rewrites)
        flags.update(["coupled"] * ("Examples interact" in str(plan)))
    for executable in step.compile(*case.args).values():
        assert not (pairs := unordered_collectives(executable.as_text())), f"unordered {pairs}"
    found = step(*case.args)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True))
    for x, y in pairs:
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert_replicas_agree(x)
    for x, y in pairs:  # What is not finite must be just the same, and then counts as 0.
        np.testing.assert_array_equal(
            np.asarray(x)[~np.isfinite(y)], np.asarray(y)[~np.isfinite(y)]
        )
    pairs = [[np.where(np.isfinite(y), z, np.zeros_like(y)) for z in (x, y)] for x, y in pairs]
    floats = [y for _, y in pairs if jnp.issubdtype(y.dtype, jnp.floating)]
    floor, norm = max(1e-3 * max(map(np.linalg.norm, floats)), 1e-30), np.linalg.norm
    pairs = [(np.asarray(x, float), np.asarray(y, float)) for x, y in pairs]
    return np.max([norm(x - y) / max(norm(y), floor) for x, y in pairs])


def verdict(seed):
    """Where float32 differs, float64 tells rounding from a fault."""
    case, flags = make_case(seed), set()
    try:
        if (error := worst_error(case, flags)) <= 1e-5:
            return "; ".join(["matched", *sorted(flags)])
    except case.refusals as refusal:
        assert re.search(r"fuzz/\w+\.py:\d+", str(refusal)), refusal
        assert not isinstance(refusal, ap.CouplingError) or "chain" in str(refusal), refusal
        return f"refused; {type(refusal).__name__}"
    if "fuse_dot_product_attention" in flags:  # Attention in float64 is left as it is.
        plain = make_case(seed)
        plain.options["strategy"]["build"] = {"enable": False}
        assert error <= 10 * worst_error(plain), f"differs by {error:.1e} once it is fused"
    with jax.enable_x64():
        assert (error := worst_error(make_case(seed))) <= 1e-11, f"differs by {error:.1e}"
    return "matched in float64"


def is_good(text):
    """A match is followed by the flags of the rewrites that were made, a refusal by its error."""
    return text.partition("; ")[0] in GOOD


def work(seeds):
    start_devices()
    blockwise._BLOCK = collective_matmul.CHUNKS = outlining._MIN_BLOCK_OPS = 2
    for seed in seeds:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            print(seed, verdict(seed), flush=True)
        except Exception as error:
            traceback.print_exc()
            text = f"{type(error).__name__}: {error}".replace("\n", " ")[:300]
            print(seed, f"failed with {text} [{make_case(seed).description}]", flush=True)


def verdicts(seeds):
    """From fresh processes, so that a hang or a crash costs just its own seed."""
    found = {}
    while left := [seed for seed in seeds if seed not in found]:
        source = f"from tests.fuzz.run import work; work({left})"
        done = subprocess.run(
            [sys.executable, "-c", source], cwd=ROOT, capture_output=True, text=True
        )
        found |= {int(seed): text for seed, text in re.findall(r"^(\d+) (.*)", done.stdout, re.M)}
        if stopped := [seed for seed in left if seed not in found]:
            found[stopped[0]] = f"hung or crashed: {done.stderr[-300:]!r}"
    return found


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.run", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    args, counts = parser.parse_args(), collections.Counter()
    seeds = range(args.first, args.first + args.count)
    parts = [seeds[i : i + PER_PROCESS] for i in range(0, len(seeds), PER_PROCESS)]
    with concurrent.futures.ThreadPoolExecutor(args.processes) as pool:
        for found in pool.map(verdicts, parts):
            for text in found.values():
                counts.update(["programs", *(text.split("; ") if is_good(text) else ["failed"])])
            bad = [f"{seed} {text}" for seed, text in found.items() if not is_good(text)]
            print(*bad, dict(counts), sep="\n", flush=True)
    sys.exit(bool(counts["failed"]))


if __name__ == "__main__":
    main()
