"""What the user asks for beyond the mesh: frozen records, or the same as nested dicts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from autopar.errors import ArgumentError, StrategyError, require_count, unknown_name

SCHEDULE_MODES = ("FThenB", "1F1B")
EXECUTORS = ("auto", "jobs")


class _Section:
    """Gives a dataclass a constructor that suggests the nearest field for an unknown one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        fields = [field.name for field in dataclasses.fields(cls)]  # type: ignore[arg-type]
        for name in kwargs:
            if name not in fields:
                raise StrategyError(unknown_name(f"{cls.__name__} field", name, fields))
        return super().__new__(cls)

    @classmethod
    def _coerce(cls, given: Any) -> Self:
        if given is None:
            return cls()
        if isinstance(given, cls):
            return given
        if isinstance(given, Mapping):
            return cls(**given)
        raise ArgumentError(f"Expected ap.{cls.__name__}(...) or a dict, but got {given!r}.")


def canonical_mode(field: str, given: Any, modes: Sequence[str]) -> str:
    """The mode that `given` names, in any letter case."""
    for mode in modes:
        if mode.lower() == str(given).lower():
            return mode
    raise StrategyError(unknown_name(field, str(given), modes))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline(_Section):
    """Micro-batching, and the order in which stages work through the micro-batches.

    Attributes:
        enable: `False` runs the stages once, on the whole batch.
        schedule_mode: `"1F1B"` or `"FThenB"`, in any letter case.
        accumulate_steps: Micro-batches per step. Without a `pp` axis, this is gradient
            accumulation.
        micro_batch_size: Examples per micro-batch and replica: the other way to say it. An
            `accumulate_steps` above 1 must agree with it.
        executor: `"jobs"` runs each job as its own `shard_map`; `"auto"` chooses that.
    """

    enable: bool | None = None
    schedule_mode: str = "1F1B"
    accumulate_steps: int = 1
    micro_batch_size: int | None = None
    executor: str = "auto"

    def __post_init__(self) -> None:
        for field, modes in ("schedule_mode", SCHEDULE_MODES), ("executor", EXECUTORS):
            object.__setattr__(self, field, canonical_mode(field, getattr(self, field), modes))
        _require_switch(self.enable)
        require_count("accumulate_steps", self.accumulate_steps, StrategyError)
        if self.micro_batch_size is not None:
            require_count("micro_batch_size", self.micro_batch_size, StrategyError)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding(_Section):
    """What the `fsdp` axis splits besides the batch.

    Attributes:
        enable: `False` splits nothing more. `None` is on when the mesh has `fsdp`.
        stage: 1 splits the optimizer's state, 2 the gradients too, and 3 the weights as well.
    """

    enable: bool | None = True
    stage: int = 3

    def __post_init__(self) -> None:
        _require_switch(self.enable)
        if isinstance(self.stage, bool) or self.stage not in (1, 2, 3):
            raise StrategyError(f"The sharding stage must be 1, 2 or 3, but is {self.stage!r}.")


def _require_switch(enable: Any) -> None:
    if not isinstance(enable, bool | None):
        raise StrategyError(f"enable must be True, False or None, but is {enable!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(_Section):
    """How to run a step on its mesh. Each section may be given as a dict.

    >>> Strategy(pipeline={"accumulate_steps": 4}).pipeline.accumulate_steps
    4
    """

    pipeline: Pipeline = dataclasses.field(default_factory=Pipeline)
    sharding: Sharding = dataclasses.field(default_factory=lambda: Sharding(enable=None))

    def __post_init__(self) -> None:
        object.__setattr__(self, "pipeline", Pipeline._coerce(self.pipeline))
        given = {"enable": None} if self.sharding is None else self.sharding
        object.__setattr__(self, "sharding", Sharding._coerce(given))


def as_strategy(given: Strategy | Mapping[str, Any] | None) -> Strategy:
    """The `Strategy` that a user's `strategy=` argument stands for."""
    return Strategy._coerce(given)
