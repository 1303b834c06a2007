"""The folder in which `fit` keeps the last few checkpoints of a run."""

import contextlib
import dataclasses
import math
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import jax

from autopar.checkpoints import commits, paths, reading, store
from autopar.checkpoints import folder as folders
from autopar.checkpoints.leaves import Leaves
from autopar.checkpoints.meeting import Meeting
from autopar.checkpoints.paths import PathLike, Place
from autopar.errors import CheckpointError
from autopar.training.position import Position
from autopar.training.run_lock import locked
from autopar.training.state import TrainState

# A smaller frozen part is not worth a folder of its own, which Orbax alone would not find.
_LEAST_FROZEN_SHARE = 0.1


class RunFolder:
    """Holds `step_00000100` and so on, for one run at a time. One is written while steps run.

    Attributes:
        is_frozen_saved: Whether the newest checkpoint's frozen leaves are still the state's.
    """

    def __init__(self, path: PathLike, keep: int) -> None:
        self.path, self._keep = paths.as_place(path), keep
        self.is_frozen_saved = False
        self._saving: store.Saving | None = None
        self._newest: int | None = None
        self._lock = contextlib.ExitStack()
        self._refusal: CheckpointError | None = None

    def __enter__(self) -> "RunFolder":
        def failure(error: Exception) -> str:
            cause = getattr(error, "strerror", None) or store.cause_of(error)
            return f"Cannot keep checkpoints in {self.path}: {cause}."

        meeting = Meeting(CheckpointError)
        with contextlib.ExitStack() as lock:
            with meeting.failing_together(failure):
                if paths.is_bucket(self.path):
                    paths.entries(self.path)  # It has no locks, but may refuse to be read.
                else:
                    self.path.mkdir(parents=True, exist_ok=True)
                    if jax.process_index() == 0:
                        lock.enter_context(locked(self.path))
                        self._undo_half_replacements()
                meeting.share()
            try:
                with meeting.failing_together(failure):
                    meeting.require_shared(self.path)
            except CheckpointError as error:
                self._refusal = error
            self._lock = lock.pop_all()
        return self

    def _undo_half_replacements(self) -> None:
        """A crash between the two renames of a save leaves the step's checkpoint hidden."""
        for previous in self.path.glob(".step_*.previous"):
            folder = self.path / previous.name[1:].removesuffix(".previous")
            if folders.latest(folder) == previous:
                previous.rename(folder)

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def require_writable(self) -> None:
        """A run that has no step left to take may still be read from a read-only folder."""
        if self._refusal:
            raise self._refusal

    def _steps(self) -> dict[int, Place]:
        names = (
            (re.fullmatch(r"step_(\d+)", path.name), path) for path in paths.entries(self.path)
        )
        return dict(sorted((int(found[1]), path) for found, path in names if found))

    def _checkpoints(self) -> dict[int, Place]:
        return {step: path for step, path in self._steps().items() if commits.is_committed(path)}

    def _folder_of(self, step: int) -> Place:
        return self.path / f"step_{step:08d}"

    def best(self, name: str | None) -> tuple[float, Place | None]:
        """The lowest score of this name, and the earliest checkpoint that was saved with it."""
        scores = ((_scores(path).get(name), path) for path in self._checkpoints().values())
        scored = [(score, path) for score, path in scores if score is not None]
        return min(scored, key=lambda pair: pair[0], default=(math.inf, None))

    def resume(self, state: TrainState, donate: bool) -> tuple[TrainState, Position] | None:
        """The newest whole checkpoint, or `None` if there is none or `state` is at a later step.

        With `donate`, the weights and optimizer state of `state` are deleted first, to make room.
        """
        found = self._checkpoints()
        newest = max(found, default=-1)
        if len({*map(tuple, Meeting(CheckpointError).share([*found]))}) > 1:
            raise CheckpointError(
                f"The processes see different checkpoints in {self.path}. All must share it."
            )
        if 0 <= newest < state.step:
            warnings.warn(
                f"The state is at step {state.step}, past the newest checkpoint's {newest}, so the "
                "data starts anew. To keep the place in it, pass the state from engine.init.",
                stacklevel=3,
            )
        if newest < state.step:
            return None
        usable = {step: path for step, path in found.items() if step >= state.step}
        step, manifest, damaged = _newest_whole(usable)
        folder = found[step]
        try:
            positions = [Position(**fields) for fields in manifest.notes["positions"]]
        except (KeyError, TypeError):
            raise CheckpointError(
                f"{folder} has no position in the data, so fit did not write it. Read it with "
                "engine.load, and give fit another folder."
            ) from None

        def make_room() -> None:
            for leaf in jax.tree.leaves((state.params, state.opt_state)):
                if isinstance(leaf, jax.Array) and not leaf.is_deleted():
                    leaf.delete()

        restored = reading.read(folder, manifest, state, make_room if donate else None)
        self._newest, self.is_frozen_saved = step, True
        self._set_aside(damaged, step)
        if len(positions) == jax.process_count():
            return restored, positions[jax.process_index()]
        return restored, Position(positions[0].epoch, positions[0].batch)

    def _set_aside(self, damaged: Mapping[Place, str], step: int) -> None:
        """Damaged checkpoints would count as newest, and be pruned or replaced."""
        for folder, cause in damaged.items():
            moves = jax.process_index() == 0 and not self._refusal
            kept = f" The damaged one is kept as {commits.set_aside(folder)}." if moves else ""
            warnings.warn(f"Resuming from step {step} instead. {cause}{kept}", stacklevel=4)

    def save(
        self,
        state: TrainState,
        position: Position,
        is_finite: bool,
        frozen: Collection[int],
        scores: Mapping[str, float],
    ) -> None:
        """Starts a save.

        Args:
            is_finite: Whether `opt_state` and `model_state` stayed finite.
            frozen: The positions of the leaves that no step changes.
            scores: The score by its name, if this is the best checkpoint so far.
        """
        if state.step != self._newest or scores:
            self.wait()
            positions = Meeting(CheckpointError).share(dataclasses.asdict(position))
            notes = {"positions": positions, "is_finite": is_finite, "scores": scores}
            folder, shared = self._folder_of(state.step), self._frozen_part(state, frozen)
            self._saving = store.start_saving(folder, state, notes, self._drop_old, frozen=shared)
            self._newest, self.is_frozen_saved = state.step, True

    def _frozen_part(self, state: TrainState, frozen: Collection[int]) -> store.Frozen | None:
        """Reuses the newest checkpoint's frozen leaves if they are unchanged, or saves them."""
        leaves = Leaves(state)
        sizes = [getattr(leaf, "nbytes", 0) for leaf in leaves.values]
        if sum(sizes[i] for i in frozen) <= _LEAST_FROZEN_SHARE * sum(sizes):
            return None
        names = {path for i, path in enumerate(leaves.types) if i in frozen}
        meeting = Meeting(CheckpointError)
        folder = self._saved_frozen(names) if jax.process_index() == 0 else None
        # Process 0 tells the others whether it found one. `share` leaves out each `None`.
        if not meeting.share(True if folder else None):
            folder = self.path / f"frozen_{meeting.token()}"
            store.start_saving(folder, state, {}, only=names).result()
        return store.Frozen(folder, names)

    def _saved_frozen(self, names: set[str]) -> Place | None:
        if self._newest is None or not self.is_frozen_saved:
            return None
        with contextlib.suppress(CheckpointError, OSError):  # The user may have moved it away.
            newest = self._folder_of(self._newest)
            if name := folders.read_manifest(newest).frozen:
                manifest = folders.read_manifest(folder := paths.within(newest, name))
                for file, size in manifest.files.items():
                    folders.CHECKPOINT.require_file(folder, file, size)
                return folder if manifest.leaves.keys() == names else None
        return None

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _drop_old(self) -> None:
        """Keeps the last `keep` checkpoints, the best, and the newest whose state is all finite."""
        steps = self._steps().values()
        found = [folder for folder in steps if (folder / folders.MANIFEST).is_file()]
        finite = (x for x in reversed(found) if _notes(x).get("is_finite", True))
        best = (self.best(name)[1] for name in {name for x in found for name in _scores(x)})
        spared = [*found[-self._keep :], next(finite, None), *best]
        for folder in steps:
            if folder not in spared and (folder in found or not commits.is_committed(folder)):
                commits.remove(folder)
        for path in paths.entries(self.path):
            if re.fullmatch(r"\.(step|frozen)_\w+\.saving", path.name):
                paths.delete(path)
        self._drop_unused_frozen()

    def _drop_unused_frozen(self) -> None:
        """Any subfolder may be a checkpoint that needs a frozen part, since users rename them."""
        found = paths.entries(self.path)
        parts = [path for path in found if re.fullmatch("frozen_[0-9a-f]{16}", path.name)]
        if not parts:
            return
        try:
            users = (x for x in found if x not in parts and _has_manifest(x))
            used = [paths.within(x, folders.read_manifest(x).frozen) for x in users]
        except CheckpointError:
            return
        for part in parts:
            if part not in used and not any(map(commits.is_set_aside, found)):
                commits.remove(part)


def _newest_whole(found: Mapping[int, Place]) -> tuple[int, folders.Manifest, dict[Place, str]]:
    """The newest undamaged checkpoint's step and manifest, and the fault of each later one."""
    damaged: dict[Place, str] = {}
    for step, folder in reversed([*found.items()]):
        try:
            return step, folders.find(folder)[1], damaged
        except folders.DamagedCheckpointError as error:
            damaged[folder] = str(error).removesuffix(f" {folders.CHECKPOINT.remedy}")
    raise CheckpointError(
        f"{next(iter(damaged.values()))} No earlier checkpoint can take its place. Copy it again, "
        "or use another checkpoint_dir to start anew."
    )


def _scores(folder: Place) -> Mapping[Any, float]:
    return _notes(folder).get("scores", {})


def _has_manifest(folder: Place) -> bool:
    """A subfolder may be closed to this user, as a volume's `lost+found` is."""
    try:
        return bool((folder / folders.MANIFEST).exists())
    except PermissionError:
        return False


def _notes(folder: Place) -> Mapping[str, Any]:
    try:
        return folders.read_manifest(folder).notes
    except CheckpointError:
        return {"is_finite": False}
