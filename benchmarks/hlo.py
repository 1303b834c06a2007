"""Reads traffic, and its order, off compiled HLO."""

import collections
import functools
import math
import re
from collections.abc import Iterator

_OP = re.compile(r"^\s*(?:ROOT )?%?[\w.-]+ = (\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\w*\[([\d,]*)\]")
_CALLED = re.compile(r"\b(?:body|calls|condition|to_apply|\w+_computations?)=(\{.*?\}|[%\w.-]+)")
# What a device sends, as a multiple of the result, in a group of n.
_SENT = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
}


def _sizes(types: str) -> list[int]:
    return [
        math.prod(int(n) for n in dims.split(",") if n) * int(re.sub(r"\D", "", dtype) or 8) // 8
        for dtype, dims in _ARRAY.findall(types)
    ]


def _group_size(rest: str) -> int:
    if listed := re.search(r"replica_groups=\{\{([\d,]+)\}", rest):
        return listed[1].count(",") + 1
    if counted := re.search(r"replica_groups=\[\d+,(\d+)\]", rest):
        return int(counted[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)\].*?\{(.*?)\}", rest):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[axis]) for axis, part in axes)
    return 1


def _collectives(text: str) -> Iterator[tuple[str, float]]:
    """Each collective's kind, and the bytes that a device sends."""
    for types, name, rest in _OP.findall(text):
        if (kind := name.removesuffix("-start")) not in _SENT:
            continue
        sizes = _sizes(types)
        if types.startswith("((") or name not in (kind, "all-reduce-start"):  # With operands.
            sizes = sizes[len(sizes) // 2 :] if len(sizes) % 2 == 0 else sizes[1:2]
        yield kind, sum(sizes) * _SENT[kind](_group_size(rest))


def _computations(text: str) -> dict[str, str]:
    """The body of each computation. The one that runs is named ENTRY."""
    found = re.findall(r"^(ENTRY|%?[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL)
    return {name.lstrip("%"): body for name, body in found}


def collective_bytes(text: str) -> collections.Counter[str]:
    """What one device sends, by kind. Loops count as often as they run, and branches once."""
    bodies = _computations(text)

    def within(name: str) -> collections.Counter[str]:
        sent: collections.Counter[str] = collections.Counter()
        for kind, size in _collectives(bodies[name]):
            sent[kind] += round(size)
        for _, op, rest in _OP.findall(bodies[name]):
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
            called = [] if op.endswith("-done") else _CALLED.findall(rest)
            for inner in re.findall(r"[\w.-]+", " ".join(called)):
                times = int(trips[1]) if trips else 1
                sent.update({kind: times * size for kind, size in within(inner).items()})
        return sent

    return within("ENTRY")


def copy_bytes(text: str) -> int:
    """The bytes that `copy` ops write, outside fusions. One in a loop counts once."""
    total = 0
    for computation in text.split("\n}\n"):
        if not re.search(r"^%?fused_", computation.strip()):
            found = _OP.findall(computation)
            total += sum(sum(_sizes(types)) for types, name, _ in found if name == "copy")
    return total


def overlapped(text: str, by_matmuls: bool = False) -> tuple[int, int]:
    """How many collectives have compute, or a matmul, between their start and end, of how many."""
    started: dict[str, bool] = {}
    ended = []
    for line in text.splitlines():
        match = _OP.match(line)
        name = match[2] if match else ""
        if name.endswith("-start"):
            started[line.split(" = ")[0].split()[-1].lstrip("%")] = False
        elif match and name.endswith("-done"):
            ended.append(started.pop(match[3].split(")")[0].split()[-1].lstrip("%"), False))
        elif name in _SENT:
            ended.append(False)
        elif name in ("fusion", "custom-call", "conditional", "while"):
            if by_matmuls and not re.search(r"__triton_\w*gemm|__cublas", line):
                continue
            started = dict.fromkeys(started, True)
    return sum(ended), len(ended)


def unordered_collectives(text: str) -> list[tuple[str, str]]:
    """The pairs of ops that XLA:CPU may run at once, though both communicate.

    One of a pair is a loop or a branch with collectives inside, and neither depends on the other.
    """
    bodies, pairs = _computations(text), []

    @functools.cache
    def communicates(op: str, rest: str) -> bool:
        called = re.findall(r"[\w.-]+", " ".join(_CALLED.findall(rest)))
        inner = (found[1:] for name in called for found in _OP.findall(bodies[name]))
        return op in _SENT or any(communicates(*found) for found in inner)

    for body in bodies.values():
        earlier: dict[str, set[str]] = {}  # For each op, those that communicate and precede it.
        communicating: dict[str, str] = {}  # The kind of each op so far that communicates.
        for line in filter(None, map(_OP.match, body.splitlines())):
            name, (_, op, rest) = re.findall(r"%[\w.-]+", line[0])[0], line.groups()
            operands = re.findall(r"%[\w.-]+", rest.partition(")")[0])
            earlier[name] = set().union(*(earlier[x] for x in operands))
            if communicates(op, rest):
                for other, kind in communicating.items():
                    if other not in earlier[name] and not (op in _SENT and kind in _SENT):
                        pairs.append((other, name))
                communicating[name] = op
                earlier[name].add(name)
    return pairs
