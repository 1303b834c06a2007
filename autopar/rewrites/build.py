"""The order of the build strategy's passes, and the report of what they matched."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import jaxpr_as_fun

from autopar.errors import StrategyError
from autopar.ir.replace import Replacement, replaced
from autopar.options.strategy import BuildStrategy
from autopar.rewrites import convolutions, dense, read, replay
from autopar.rewrites.attention import match
from autopar.rewrites.buckets import summed_gradients
from autopar.rewrites.flat_updates import flat_updates
from autopar.rewrites.sync_batch_norm import sync_batch_norms
from autopar.rewrites.uses import Uses

Pass = tuple[str, Callable[[Uses], Iterator[Replacement]]]
# By default, attention is fused only if each head has at least this many scores.
_SCORES_WORTH_FUSING = 1024 * 1024
ATTENTION, TILE = "fuse_dot_product_attention", "tile"
_BATCH_NORM_FLAGS = ("fuse_resunit", "fuse_bn_act_ops", "fuse_bn_add_act_ops")


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """What a pass of the build strategy matched.

    Attributes:
        flag: The field of `BuildStrategy`.
        what: The ops, in words.
        source: The user's line.
        struct_name: The scopes around them.
        bytes_saved: What a device is predicted not to hold any more, for tiles and attention.
    """

    flag: str
    what: str
    source: str
    struct_name: str
    bytes_saved: int = 0

    def __str__(self) -> str:
        saved = f", and saves {self.bytes_saved:,} bytes" if self.bytes_saved else ""
        return f"{self.source}: {self.flag} took {self.what}, in {self.struct_name}{saved}"


_report = contextvars.ContextVar[list[Rewrite]]("report")


@contextlib.contextmanager
def reporting() -> Iterator[list[Rewrite]]:
    """Collects the rewrites that are made within it."""
    found: list[Rewrite] = []
    token = _report.set(found)
    try:
        yield found
    finally:
        _report.reset(token)


def record(rewrite: Rewrite) -> None:
    _report.get([]).append(rewrite)


def report(flag: str, replacements: Sequence[Replacement], order: Any) -> None:
    firsts = [(min(one.old, key=order.get), one.what) for one in replacements]
    for op, what in sorted(firsts, key=lambda pair: order[pair[0]]):
        record(Rewrite(flag, what, op.source, op.struct_name))


def attention_options(build: BuildStrategy) -> dict[str, Any]:
    """The fewest scores per head that are fused, and any reason to use the portable kernel."""
    is_default = build.fuse_dot_product_attention is None
    is_portable = build.attention_kernel == "portable"
    return {
        "least_scores": _SCORES_WORTH_FUSING if is_default else 0,
        "unfit": 'attention_kernel is "portable"' if is_portable else None,
    }


def _model_passes(build: BuildStrategy, is_under_parallelize: bool) -> list[Pass]:
    """Larger patterns come before those that they contain."""
    axis, options = build.sync_batch_norm, attention_options(build)
    passes: list[Pass] = [
        ("sync_batch_norm", lambda graph: sync_batch_norms(graph, axis, is_under_parallelize)),
        *((flag, convolutions.folded_norms) for flag in _BATCH_NORM_FLAGS),
        ("fuse_relu_depthwise_conv", convolutions.relu_depthwise_convs),
        ("fuse_resunit", convolutions.residual_units),
        ("fuse_bn_act_ops", convolutions.norm_activations),
        ("fuse_bn_add_act_ops", convolutions.norm_add_activations),
        (ATTENTION, lambda graph: match.attentions(graph, is_under_parallelize, **options)),
        ("fuse_gemm_epilogue", dense.gemm_epilogues),
        ("fuse_gemm_epilogue", dense.sibling_matmuls),
        ("fuse_elewise_add_act_ops", dense.residual_norms),
        ("fuse_elewise_add_act_ops", dense.bias_activations),
        ("enable_auto_fusion", dense.elementwise_chains),
    ]
    return [(flag, find) for flag, find in passes if getattr(build, flag) is not False]


def run_built(
    jaxpr: Any, args: Sequence[Any], build: BuildStrategy, is_under_parallelize: bool
) -> list[Any]:
    """The results of `jaxpr` after the passes. `parallelize` fuses the optimizer by itself."""
    passes = _model_passes(build, is_under_parallelize)
    if source := read.gradient_in(jaxpr):
        later = {ATTENTION} if is_under_parallelize else set()
        if flag := next((f for f, _ in passes if getattr(build, f) and f not in later), None):
            raise StrategyError(
                f"{source}: this function has taken a gradient already, so {flag} cannot rewrite "
                "its model. Wrap the loss: jax.value_and_grad(ap.apply_build_strategy(loss_fn, "
                f"ap.BuildStrategy({flag}={getattr(build, flag)!r})))."
            )
        passes = []
        if build.fuse_all_optimizer_ops and not is_under_parallelize:
            passes = [("fuse_all_optimizer_ops", find) for find in (summed_gradients, flat_updates)]
    if not passes:  # Reading it would drop a loss that the step does not return.
        return jaxpr_as_fun(jaxpr)(*args)
    return _run(jaxpr, args, passes)


def _is_explicit(replacement: Replacement) -> bool:
    """Whether an operand is sharded over explicit axes, where new ops would need shardings."""
    atoms = (atom for op in replacement.old for atom in op.origin.equation.invars)
    return any(any(atom.aval.sharding.spec) for atom in atoms)


def _run(jaxpr: Any, args: Sequence[Any], passes: Sequence[Pass]) -> list[Any]:
    graph = Uses(read.read(jaxpr))
    for flag, find in passes:
        found = (one for one in find(graph) if flag == "sync_batch_norm" or not _is_explicit(one))
        program, made = replaced(graph.program, found)
        report(flag, made, graph.position)
        graph = Uses(program) if made else graph
    inside = functools.partial(_run, passes=passes)
    ops = [replay.with_bodies(op, inside) if replay.has_bodies(op) else op for op in graph.ops]
    return replay.run(graph.program.with_ops(ops), args)
