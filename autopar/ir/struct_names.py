"""Gives each op a struct name: its path in the model, such as `/GPT/Block_3/`.

Names come from `jax.named_scope`. An op outside every scope is named after the weights it uses.
So is every op under torchax, whose scopes name single operations, such as `linear_14`.
"""

import collections
import dataclasses
import functools
import posixpath
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from autopar.ir import primitives
from autopar.ir.origin import Role
from autopar.ir.program import Constant, Op, Program, Value

ROOT = "/"
RECOMPUTATION = "rematted_computation"

_MOST_LISTED = 24


class ScopeNamer:
    """Names the scopes of one trace, numbering equal siblings: `Block`, `Block_1`, `Block_2`.

    JAX creates a new object each time a scope is entered, and derivatives keep that object, so its
    identity ties a backward op to its forward scope. A jitted function is traced once however often
    it is called, so the call is part of the key too.
    """

    def __init__(self) -> None:
        self._names: dict[tuple[str, int, object], str] = {}
        self._forward: dict[tuple[str, int], list[str]] = collections.defaultdict(list)
        self._backward: collections.Counter[tuple[str, int]] = collections.Counter()
        self._repeats: collections.Counter[str] = collections.Counter()
        # The scopes around each name. This keeps them alive, so that no `id` is reused.
        self._scopes: dict[str, tuple[Any, ...]] = {}

    def enter(self, parent: str, scope: Any, call: object, is_backward: bool) -> str:
        """The struct name inside `scope`. `call` identifies the enclosing `jit` call."""
        # Under `jax_remat3`, a recomputation's body lists the scopes around it again.
        is_entered = any(scope is outer for outer in self._scopes.get(parent, ()))
        if is_entered or _is_uninformative(scope.name):
            return parent
        key = parent, id(scope)
        if (*key, call) not in self._names:
            earlier = self._forward[key]
            if is_backward and earlier:  # Backward calls come in reverse.
                self._backward[key] += 1
                self._names[*key, call] = earlier[-self._backward[key] % len(earlier)]
            else:
                earlier.append(self._new_name(parent, scope))
                self._names[*key, call] = earlier[-1]
        return self._names[*key, call]

    def _new_name(self, parent: str, scope: Any) -> str:
        path = parent + scope.name
        name = f"{path}/"
        while name in self._scopes:
            self._repeats[path] += 1
            name = f"{path}_{self._repeats[path]}/"
        self._scopes[name] = (*self._scopes.get(parent, ()), scope)
        return name


def _is_uninformative(scope: str) -> bool:
    """Whether a scope says nothing about the position in the model.

    JAX adds scopes for einsums and remat, and Equinox adds one per class, not per layer.
    """
    return scope == RECOMPUTATION or "->" in scope or scope.startswith("eqx.")


def name_by_weights(program: Program, paths: Mapping[Value, str]) -> Program:
    """Names the ops that are outside every scope. `paths` has the dotted path of each weight.

    An op that uses a weight is named after the weight's layer. Any other op gets the common prefix
    of the nearest such names before and after it.
    """
    if paths and "torchax" in sys.modules and _scopes_name_operations(program):
        program = _unscoped(program)
    return _named(program, {weight: _layer_name(path) for weight, path in paths.items()}, ROOT)


def _scopes_name_operations(program: Program) -> bool:
    """Whether the model has a scope around each operation, and none around a layer.

    Then every matmul is in a scope, most scopes have none, and each covers one line of the model.
    """
    scopes = collections.defaultdict[str, list[Op]](list)
    for op in [op for op in program.ops if op.role is Role.FORWARD] or program.ops:
        scopes[op.struct_name.split("/")[1]].append(op)
    if any(map(primitives.has_matmul, scopes.pop("", []))):
        return False
    with_matmul = sum(any(map(primitives.has_matmul, ops)) for ops in scopes.values())
    if not 0 < 2 * with_matmul < len(scopes):
        return False
    return all(len({op.source for op in ops}) == 1 for ops in scopes.values())


def _unscoped(program: Program) -> Program:
    ops = (
        op.replace(
            origin=dataclasses.replace(op.origin, struct_name=ROOT),
            regions=tuple(map(_unscoped, op.regions)),
        )
        for op in program.ops
    )
    return program.replace(ops=tuple(ops))


def _layer_name(path: str) -> str:
    """`model.blocks.0.up.kernel` gives `/model/blocks_0/up/`."""
    first, *keys = path.split(".")
    if not (len(keys) == 1 and keys[0].isdigit()):  # In `weights.3`, the index is the layer.
        keys = keys[:-1]
    return f"/{first}" + "".join(f"_{key}" if key.isdigit() else f"/{key}" for key in keys) + "/"


@functools.lru_cache(maxsize=1024)
def _common_prefix(*names: str) -> str:
    return names[0] if len(set(names)) == 1 else posixpath.commonpath(names).rstrip("/") + "/"


def _named(program: Program, layers: dict[Value, str], default: str) -> Program:
    """Names the ops of one program or region. `layers` maps each weight to its layer's name."""
    own: list[str | None] = []
    for op in program.ops:
        used = [layers[value] for value in op.inputs if value in layers]
        own.append(_common_prefix(*used) if used and op.struct_name == ROOT else None)
        if used and all(value in layers or isinstance(value, Constant) for value in op.inputs):
            # A value computed from weights alone, such as a cast, counts as a weight too.
            layers.update(dict.fromkeys(op.outputs, _common_prefix(*used)))
    following: list[str] = [default]
    for name in reversed(own):
        following.append(name or following[-1])
    ops, previous = [], default
    for op, name in zip(program.ops, own, strict=True):
        previous = name or previous
        ops.append(_renamed(op, name or _common_prefix(previous, following[-1]), layers))
        following.pop()
    return program.replace(ops=tuple(ops))


def _renamed(op: Op, name: str, layers: Mapping[Value, str]) -> Op:
    """Gives `op` this name unless a scope has named it, and names the ops in its regions."""
    if op.struct_name != ROOT or (name == ROOT and not op.regions):
        return op
    regions = []
    for region in op.regions:
        pairs = zip(region.inputs, op.inputs, strict=True)
        inner_layers = {new: layers[old] for new, old in pairs if old in layers}
        regions.append(_named(region, inner_layers, name))
    origin = dataclasses.replace(op.origin, struct_name=name)
    return op.replace(origin=origin, regions=tuple(regions))


def layer_named(regex: re.Pattern[str], name: str) -> str | None:
    """The prefix of `name` that ends with the component `regex` matches, or `None`.

    For example, `Block` in `/GPT/Block_3/Dense_0/` gives `/GPT/Block_3`.
    """
    if (match := regex.search(name)) and match.group().strip("/"):
        end = name.find("/", match.start() + len(match.group().rstrip("/")))
        number = re.match(r"/\d+(?=/)", name[end:])  # Include an index, as in `layers/3`.
        return name[:end] + (number.group() if number else "")
    return None


def list_names(struct_names: Iterable[str]) -> str:
    """A sentence for an error message that lists these names, preferring the outermost."""
    paths = dict.fromkeys(struct_names)
    prefixes = dict.fromkeys(p[: m.end()] for p in paths for m in re.finditer("(?<=.)/", p))
    shown = set(sorted(prefixes, key=lambda path: path.count("/"))[:_MOST_LISTED])
    listed = ", ".join(path for path in prefixes if path in shown)
    more = f", and {len(prefixes) - len(shown)} more" if len(prefixes) > len(shown) else ""
    if not listed:
        return "The model has no names. Add some with ap.name_struct."
    return f"The names are {listed}{more}."
