"""What the user asks for beyond the mesh: frozen records, or the same as nested dicts."""

# `Section` hides its init-only variable from each `__post_init__`, which mypy cannot see.
# mypy: disable-error-code="override"

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from autopar.errors import StrategyError, canonical_mode, require_count
from autopar.layout.mesh import FSDP_AXIS, SEQUENCE_AXIS, ProcessMesh, role_size
from autopar.limits import MOST_DEVICES, require_at_most
from autopar.options.hardware import Hardware, as_started, this_machine
from autopar.options.sections import (
    Section,
    as_names,
    require_between,
    require_bool,
    require_pattern,
    require_switch,
)
from autopar.schedules.modes import MODES, check_degree
from autopar.schedules.schedule import Schedule, validate

SINGLE_PROGRAM = "single_program"
EXECUTORS = ("auto", "jobs", SINGLE_PROGRAM)
AMP_DTYPES, AMP_LEVELS = ("bfloat16", "float16"), ("o1", "o2")
ATTENTION_KERNELS = ("auto", "portable")
OFFLOADED = ("optimizer", "activations")
RECOMPUTE_LEVELS = ("none", "cheap", "attention", "layers", "auto")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pipeline(Section):
    """Micro-batching, and the order in which stages work through the micro-batches.

    Attributes:
        enable: `False` runs the stages once, on the whole batch.
        schedule_mode: `"1F1B"`, `"FThenB"`, `"Eager1F1B"`, `"VPP"`, `"ZBH1"`, `"ZBVPP"` or
            `"Auto"`, in any letter case; or a `Schedule`.
        accumulate_steps: Micro-batches per step. Without a `pp` axis, this is gradient
            accumulation.
        micro_batch_size: Examples per micro-batch and replica: the other way to say it. An
            `accumulate_steps` above 1 must agree with it.
        vpp_degree: How many segments of the model each stage holds.
        vpp_seg_method: A regular expression over struct names, in any letter case. The layers
            that it names are shared out evenly among the segments.
        cuts: The struct names before which to cut, in the model's order.
        generation_batch_size: Sequences per micro-batch and replica, for an `ap.Generator`.
        exact: `False` averages over the micro-batches where examples interact, which also lets
            a model run that has a batch norm in every layer.
        executor: `"jobs"` runs each job as its own `shard_map`, and `"single_program"` the whole
            step as one. `"auto"` chooses `"jobs"`.
    """

    enable: bool | None = None
    schedule_mode: str | Schedule = "1F1B"
    accumulate_steps: int = 1
    micro_batch_size: int | None = None
    vpp_degree: int = 1
    vpp_seg_method: str = ""
    cuts: Sequence[str] = ()
    generation_batch_size: int = 1
    exact: bool = True
    executor: str = "auto"

    @classmethod
    def _meant_by(cls, name: str) -> str | None:
        if name.replace("_", "").lower().endswith("microbatches"):
            return (
                f"Unknown field {name!r}. Micro-batches are counted by Pipeline.accumulate_steps."
            )
        return None

    def __post_init__(self) -> None:
        self._set("executor", canonical_mode("executor", self.executor, EXECUTORS))
        require_switch(self.enable)
        require_bool("exact", self.exact)
        for field in ("accumulate_steps", "vpp_degree", "generation_batch_size"):
            require_count(field, getattr(self, field), StrategyError)
        if self.micro_batch_size is not None:
            require_count("micro_batch_size", self.micro_batch_size, StrategyError)
        if isinstance(self.schedule_mode, Schedule):
            self._agree_with(validate(self.schedule_mode))
        else:
            self._set("schedule_mode", canonical_mode("schedule_mode", self.schedule_mode, MODES))
            check_degree(self.schedule_mode, self.vpp_degree)
        self._check_cuts()

    def _agree_with(self, schedule: Schedule) -> None:
        degree = max(map(schedule.placement.count, schedule.placement))
        for field, own in ("accumulate_steps", schedule.micro_batches), ("vpp_degree", degree):
            if getattr(self, field) not in (1, own):
                raise StrategyError(
                    f"{field} is {getattr(self, field)}, but the schedule is for {own}. Leave "
                    "it out, and the schedule decides."
                )
            self._set(field, own)

    def _check_cuts(self) -> None:
        self._set("cuts", as_names("cuts", self.cuts))
        require_pattern("vpp_seg_method", self.vpp_seg_method)
        if self.cuts and self.vpp_seg_method:
            raise StrategyError("cuts and vpp_seg_method both say where to cut. Give just one.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding(Section):
    """What the `fsdp` axis splits besides the batch. Where this is on, `cp` splits the same.

    Attributes:
        enable: `False` splits nothing more. `None` is on when the mesh has `fsdp`.
        stage: 1 splits the optimizer's state, 2 the gradients too, and 3 the weights as well.
    """

    enable: bool | None = True
    stage: int = 3

    def __post_init__(self) -> None:
        require_switch(self.enable)
        if isinstance(self.stage, bool) or self.stage not in (1, 2, 3):
            raise StrategyError(f"The sharding stage must be 1, 2 or 3, but is {self.stage!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recompute(Section):
    """What the backward pass computes again, so that the forward pass need not keep it.

    Attributes:
        enable: `False` is the level `"cheap"`, which the planner then may not raise.
        level: `"none"`; `"cheap"` ops such as norms and activations, as without this section;
            `"attention"`, that is matmuls without weights too; whole `"layers"`; or `"auto"`, the
            least work with which each stage fits.
        checkpoints: Regular expressions over struct names, in any letter case. The level holds for
            the layers that they name. Without any, it holds for all, and layers are found.
        no_recompute_segments: The numbers of the layers to leave at the level `"cheap"`.
        budget: The bytes on a device that `"auto"` keeps within, as it does within `memory_limit`.
            Without either, it takes nine tenths of the hardware's memory.
    """

    enable: bool | None = True
    level: str = "layers"
    checkpoints: Sequence[str] = ()
    no_recompute_segments: Sequence[int] = ()
    budget: float | None = None

    def __post_init__(self) -> None:
        require_switch(self.enable)
        self._set("level", canonical_mode("level", self.level, RECOMPUTE_LEVELS))
        self._set("checkpoints", as_names("checkpoints", self.checkpoints))
        for pattern in self.checkpoints:
            require_pattern("checkpoints", pattern)
        numbers = self.no_recompute_segments
        if not isinstance(numbers, list | tuple | range) or {*map(type, numbers)} - {int}:
            raise StrategyError(
                f"no_recompute_segments must list layers' numbers, not {numbers!r}."
            )
        self._set("no_recompute_segments", tuple(numbers))
        if self.level == "cheap" and self.checkpoints:
            raise StrategyError('The level "cheap" holds for all layers. Leave checkpoints out.')
        if numbers and self.level in ("none", "cheap"):
            raise StrategyError('no_recompute_segments needs the level "attention" or "layers".')
        _require_bytes("budget", self.budget)
        if self.budget and self.level != "auto":
            raise StrategyError(f'A budget needs the level "auto", not "{self.level}".')


def _require_bytes(field: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Real) and float(value) > 1):
        raise StrategyError(f"{field} must be a number of bytes, but is {value!r}.")


def level_of(recompute: Recompute) -> str:
    """The level that holds, which is the usual one where the section is off."""
    return recompute.level if recompute.enable else "cheap"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Offload(Section):
    """What waits in the hosts' pinned memory. The planner turns to a `None` if nothing else fits.

    Attributes:
        enable: `False` offloads nothing, and the planner may not either.
        optimizer: The state that the step replaces and that the model does not read.
        activations: What the forward pass saves for the backward pass.
    """

    enable: bool | None = True
    optimizer: bool | None = None
    activations: bool | None = None

    def __post_init__(self) -> None:
        require_switch(self.enable)
        for field in OFFLOADED:
            if getattr(self, field) is not None:
                require_bool(field, getattr(self, field))


def offloaded(strategy: "Strategy") -> tuple[str, ...]:
    """Those of `OFFLOADED` that are on."""
    section = strategy.offload
    return tuple(x for x in OFFLOADED if section.enable is not False and getattr(section, x))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto(Section):
    """What the planner plans for.

    Attributes:
        enable: `False` turns off the planner and the memory limit.
        memory_limit: Bytes per device. The planner and the `Auto` schedule keep within it, and a
            plan whose `peak_bytes` exceed it is refused. Without a mesh, it is the hardware's.
        devices: How many devices to plan for. The default is the mesh's, or all that JAX sees.
        hardware: A `Hardware`, or the name of one, such as `"h100"`. The default is this machine.
        fill_in: Whether the planner chooses what the strategy leaves open even when given a mesh.
    """

    enable: bool | None = True
    memory_limit: float | None = None
    devices: int | None = None
    hardware: Hardware | str | None = None
    fill_in: bool = False

    def __post_init__(self) -> None:
        require_switch(self.enable)
        require_bool("fill_in", self.fill_in)
        _require_bytes("memory_limit", self.memory_limit)
        if self.devices is not None:
            require_count("devices", self.devices, StrategyError)
            require_at_most("devices", self.devices, MOST_DEVICES, StrategyError)
        if not isinstance(self.hardware, Hardware | None):
            self._set("hardware", Hardware.named(self.hardware))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Amp(Section):
    """Mixed precision: 16-bit compute on float32 weights. The loss is scaled under float16 only.

    Attributes:
        enable: `False` leaves every op as it is.
        dtype: `"bfloat16"` or `"float16"`.
        level: Under `"o1"`, matmuls and convolutions run in 16 bits, and so do plain ops whose
            operands all have 16. Under `"o2"`, one such operand is enough.
        custom_white_list: Primitives or scopes, by name, to run in 16 bits as well.
        custom_black_list: Primitives or scopes to leave as they are.
        init_loss_scaling: What the loss is first multiplied by.
        use_dynamic_loss_scaling: `False` keeps that scale.
        incr_every_n_steps: After so many steps without an overflow, the scale grows.
        decr_every_n_nan_or_inf: After so many overflows in a row, it shrinks.
        incr_ratio: The factor by which it grows.
        decr_ratio: The factor by which it shrinks.
    """

    enable: bool | None = True
    dtype: Any = "bfloat16"
    level: str = "o1"
    custom_white_list: Sequence[str] = ()
    custom_black_list: Sequence[str] = ()
    init_loss_scaling: float = 32768.0
    use_dynamic_loss_scaling: bool = True
    incr_every_n_steps: int = 1000
    decr_every_n_nan_or_inf: int = 2
    incr_ratio: float = 2.0
    decr_ratio: float = 0.8

    def __post_init__(self) -> None:
        require_switch(self.enable)
        name = getattr(self.dtype, "__name__", self.dtype)
        self._set("dtype", canonical_mode("dtype", name, AMP_DTYPES))
        self._set("level", canonical_mode("level", self.level, AMP_LEVELS))
        for field in ("custom_white_list", "custom_black_list"):
            self._set(
                field, as_names(field, getattr(self, field), 'names, as in ["exp", "lm_head"]')
            )
        if both := sorted({*self.custom_white_list} & {*self.custom_black_list}):
            raise StrategyError(f"{both[0]!r} is in the white list and the black. Keep it in one.")
        self._check_scaling()

    def _check_scaling(self) -> None:
        require_bool("use_dynamic_loss_scaling", self.use_dynamic_loss_scaling)
        for field in ("incr_every_n_steps", "decr_every_n_nan_or_inf"):
            require_count(field, getattr(self, field), StrategyError)
        require_between("init_loss_scaling", self.init_loss_scaling, 0, 2.0**100)
        require_between("incr_ratio", self.incr_ratio, 1, math.inf)
        require_between("decr_ratio", self.decr_ratio, 0, 1)
        changed = {f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}
        dynamic = sorted(field for field in changed if field.startswith(("incr_", "decr_")))
        scaling = dynamic + sorted(field for field in changed if field.endswith("loss_scaling"))
        if scaling and self.dtype != "float16":
            raise StrategyError(
                f'{scaling[0]} needs dtype="float16". bfloat16 has the range of float32, so its '
                "loss is not scaled."
            )
        if dynamic and not self.use_dynamic_loss_scaling:
            raise StrategyError(f"{dynamic[0]} needs use_dynamic_loss_scaling. Leave one out.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientMerge(Section):
    """Gradients add up over several calls, and the optimizer runs on the last of them.

    Attributes:
        enable: `False` updates the weights on every call.
        k_steps: How many calls make one update.
        avg: Whether the optimizer gets the mean of their gradients, or else the sum.
    """

    enable: bool | None = True
    k_steps: int = 1
    avg: bool = True

    def __post_init__(self) -> None:
        require_switch(self.enable)
        require_count("k_steps", self.k_steps, StrategyError)
        require_bool("avg", self.avg)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildStrategy(Section):
    """Rewrites that keep a function's values and gradients, to rounding.

    Attributes:
        enable: `False` rewrites nothing.
        fuse_dot_product_attention: Attention becomes one op, which never holds all the scores.
            `None` does that from 1,024 x 1,024 positions on.
        attention_kernel: `"auto"` takes cuDNN or the TPU's kernel where they fit. `"portable"`
            takes only XLA's own ops.
        tile: Under `parallelize`, ops whose values are far larger than their inputs and results
            run as a loop over shards: with `None` where that pays, with `True` wherever they can.
        collective_matmul: Under `parallelize`, a forward collective along `tp` and its matmul run
            in chunks, to overlap: with `None` where that pays, with `True` wherever they can.
        fuse_gemm_epilogue: A matmul, bias and activation become one op; so do sibling matmuls.
        fuse_elewise_add_act_ops: An add with an activation or a norm becomes one of `ap.ops`.
        fuse_bn_act_ops: A batch norm and its relu become one op.
        fuse_bn_add_act_ops: The same with an add between them.
        fuse_resunit: The same for a whole residual unit. With any of these three, a batch norm with
            stored statistics folds into its convolution.
        fuse_relu_depthwise_conv: A relu and the depthwise convolution after it become one op.
        enable_auto_fusion: The backward pass repeats chains of elementwise ops.
        sync_batch_norm: The axis of your own `shard_map` over which to average batch statistics.
            `True` is its only axis. This one changes the values.
        fuse_all_optimizer_ops: Gradients share collectives, and small leaves share updates.
        cache_runtime_context: Compiled programs are kept on disk: in this folder, or with `True`
            in JAX's own, or else in `~/.cache/autopar`.
    """

    enable: bool | None = True
    fuse_dot_product_attention: bool | None = None
    attention_kernel: str = "auto"
    tile: bool | None = None
    collective_matmul: bool | None = None
    fuse_gemm_epilogue: bool = False
    fuse_elewise_add_act_ops: bool = False
    fuse_bn_act_ops: bool = False
    fuse_bn_add_act_ops: bool = False
    fuse_resunit: bool = False
    fuse_relu_depthwise_conv: bool = False
    enable_auto_fusion: bool = False
    sync_batch_norm: bool | str = False
    fuse_all_optimizer_ops: bool = False
    cache_runtime_context: bool | str | os.PathLike[str] = False

    def __post_init__(self) -> None:
        require_switch(self.enable)
        kernel = canonical_mode("attention_kernel", self.attention_kernel, ATTENTION_KERNELS)
        self._set("attention_kernel", kernel)
        texts = {"sync_batch_norm": str, "cache_runtime_context": str | os.PathLike}
        texts["attention_kernel"] = str
        for field in dataclasses.fields(self)[1:]:
            value = getattr(self, field.name)
            if value is not field.default and not (
                value and isinstance(value, texts.get(field.name, ()))
            ):
                require_bool(field.name, value)


def memory_limit(strategy: "Strategy") -> float | None:
    """The limit that the user gave, if it holds."""
    return None if strategy.auto.enable is False else strategy.auto.memory_limit


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(Section):
    """How to run a step on its mesh. Each section may be given as a dict.

    Giving a section turns it on, unless it says `enable=False`. One that is not given has
    `enable=None`, which leaves it off unless the mesh or the planner calls for it.

    Attributes:
        pipeline: Micro-batches, cuts, the schedule and the executor.
        sharding: What `fsdp` splits.
        recompute: What backward computes again.
        auto: The planner's hardware and memory limit.
        amp: Mixed precision, for `Engine`.
        gradient_merge: Updates that span several calls, for `Engine`.
        build: Fusions and other rewrites.
        offload: What waits in host memory.

    >>> Strategy(pipeline={"accumulate_steps": 4}).pipeline.accumulate_steps
    4
    """

    pipeline: Pipeline = dataclasses.field(default_factory=Pipeline)
    sharding: Sharding = dataclasses.field(default_factory=lambda: Sharding(enable=None))
    recompute: Recompute = dataclasses.field(default_factory=lambda: Recompute(enable=None))
    auto: Auto = dataclasses.field(default_factory=Auto)
    amp: Amp = dataclasses.field(default_factory=lambda: Amp(enable=None))
    gradient_merge: GradientMerge = dataclasses.field(
        default_factory=lambda: GradientMerge(enable=None)
    )
    build: BuildStrategy = dataclasses.field(default_factory=lambda: BuildStrategy(enable=None))
    offload: Offload = dataclasses.field(default_factory=lambda: Offload(enable=None))

    def __post_init__(self) -> None:
        self._set("pipeline", Pipeline._coerce(self.pipeline))
        optional: dict[str, Any] = {"sharding": Sharding, "recompute": Recompute, "amp": Amp}
        optional |= {"gradient_merge": GradientMerge, "build": BuildStrategy, "offload": Offload}
        for name, section in optional.items():
            given = getattr(self, name)
            self._set(name, section._coerce({"enable": None} if given is None else given))
        self._set("auto", Auto._coerce(self.auto))

    @classmethod
    def _meant_by(cls, name: str) -> str | None:
        owners = [section for section, fields in vars(cls()).items() if name in dir(fields)]
        if len(owners) != 1:
            return Pipeline._meant_by(name)
        return f"{name!r} belongs in a section: strategy={{{owners[0]!r}: {{{name!r}: ...}}}}."


def as_strategy(given: Strategy | Mapping[str, Any] | None) -> Strategy:
    """The `Strategy` that a user's `strategy=` argument stands for."""
    return Strategy._coerce(given)


def hardware_for(strategy: Strategy) -> Hardware:
    given = strategy.auto.hardware
    return as_started(given) if isinstance(given, Hardware) else this_machine()


def overlaps_matmuls(strategy: Strategy) -> bool:
    """Whether forward collectives along `tp` may be cut into chunks with their matmuls."""
    asked = strategy.build.enable is not False and strategy.build.collective_matmul
    return hardware_for(strategy).tensor_overlap > 0 if asked is None else asked


def state_roles(strategy: Strategy, mesh: ProcessMesh) -> tuple[str, ...]:
    """The roles of the axes that FSDP shards the state over: `cp` too, wherever FSDP is in use."""
    is_on = strategy.sharding.enable or (
        strategy.sharding.enable is None and role_size(mesh, FSDP_AXIS) > 1
    )
    return (FSDP_AXIS, SEQUENCE_AXIS) if is_on else (FSDP_AXIS,)
