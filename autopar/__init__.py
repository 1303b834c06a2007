"""Automatic data, tensor and pipeline parallelism for JAX, with the numbers of one device.

The names here, in `autopar.ops` and in `autopar.extend` are the public API.
Everything else may change between releases.
"""

from autopar import ops
from autopar._version import __version__ as __version__
from autopar.api.amp import amp, with_loss_scaling
from autopar.api.annotations import name_struct, reshard, shard_tensor, with_rule
from autopar.api.build import apply_build_strategy
from autopar.api.check import check
from autopar.api.parallelize import Step, parallelize
from autopar.checkpoints.reading import restore
from autopar.checkpoints.store import save
from autopar.cost.time import Estimate
from autopar.errors import (
    ArgumentError,
    AutoparError,
    BatchError,
    CheckpointError,
    CouplingError,
    ExportError,
    GenerationError,
    LayoutError,
    MeshError,
    MismatchError,
    NonFiniteError,
    OperandError,
    ProgramError,
    StrategyError,
    UnsupportedError,
)
from autopar.layout.dist_attr import OpDistAttr, TensorDistAttr
from autopar.layout.mesh import ProcessMesh, make_mesh, merge_meshes
from autopar.layout.placements import Partial, Replicate, Shard
from autopar.options.choice import Choice
from autopar.options.hardware import Hardware
from autopar.options.strategy import (
    Amp,
    Auto,
    BuildStrategy,
    GradientMerge,
    Offload,
    Pipeline,
    Recompute,
    Sharding,
    Strategy,
)
from autopar.plots.layout import plot_layout
from autopar.plots.memory import plot_memory
from autopar.plots.schedule import plot_schedule
from autopar.report.figures import Collective, Fallback
from autopar.report.plan import Plan, RunnerUp
from autopar.report.profile import Profile, Span
from autopar.report.rank_program import RankProgram
from autopar.resharding.query import Reshard, choose_reshard_func
from autopar.resharding.search import register_reshard_func
from autopar.rewrites.build import Rewrite
from autopar.runtime.arrays import gather
from autopar.runtime.calibrate import calibrate
from autopar.runtime.destinations import on_mesh
from autopar.runtime.devices import simulate_devices
from autopar.runtime.processes import batch_share, global_batch
from autopar.schedules.modes import make_schedule
from autopar.schedules.schedule import Job, Schedule
from autopar.serving.export import export
from autopar.serving.generate import generate
from autopar.serving.generator import Generator
from autopar.serving.load import load_exported
from autopar.stored_array import StoredArray, open_safetensors
from autopar.training.engine import Engine
from autopar.training.loop import History
from autopar.training.state import TrainState

__all__ = [
    "Amp",
    "ArgumentError",
    "Auto",
    "AutoparError",
    "BatchError",
    "BuildStrategy",
    "CheckpointError",
    "Choice",
    "Collective",
    "CouplingError",
    "Engine",
    "Estimate",
    "ExportError",
    "Fallback",
    "GenerationError",
    "Generator",
    "GradientMerge",
    "Hardware",
    "History",
    "Job",
    "LayoutError",
    "MeshError",
    "MismatchError",
    "NonFiniteError",
    "Offload",
    "OpDistAttr",
    "OperandError",
    "Partial",
    "Pipeline",
    "Plan",
    "ProcessMesh",
    "Profile",
    "ProgramError",
    "RankProgram",
    "Recompute",
    "Replicate",
    "Reshard",
    "Rewrite",
    "RunnerUp",
    "Schedule",
    "Shard",
    "Sharding",
    "Span",
    "Step",
    "StoredArray",
    "Strategy",
    "StrategyError",
    "TensorDistAttr",
    "TrainState",
    "UnsupportedError",
    "amp",
    "apply_build_strategy",
    "batch_share",
    "calibrate",
    "check",
    "choose_reshard_func",
    "export",
    "gather",
    "generate",
    "global_batch",
    "load_exported",
    "make_mesh",
    "make_schedule",
    "merge_meshes",
    "name_struct",
    "on_mesh",
    "open_safetensors",
    "ops",
    "parallelize",
    "plot_layout",
    "plot_memory",
    "plot_schedule",
    "register_reshard_func",
    "reshard",
    "restore",
    "save",
    "shard_tensor",
    "simulate_devices",
    "with_loss_scaling",
    "with_rule",
]
