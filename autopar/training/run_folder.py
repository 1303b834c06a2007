"""The folder in which `fit` keeps the last few checkpoints of a run."""

import contextlib
import dataclasses
import itertools
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path

import jax

from autopar.checkpoints import folder as folders
from autopar.checkpoints import store
from autopar.checkpoints.meeting import Meeting
from autopar.errors import CheckpointError
from autopar.training.position import Position
from autopar.training.run_lock import locked
from autopar.training.state import TrainState


class RunFolder:
    """Holds `step_00000100` and so on, for one run at a time. One is written while steps run."""

    def __init__(self, path: folders.PathLike, keep: int) -> None:
        self.path, self._keep = folders.as_folder(path), keep
        self._saving: store.Saving | None = None
        self._newest: int | None = None
        self._lock = contextlib.ExitStack()
        self._refusal: CheckpointError | None = None

    def __enter__(self) -> "RunFolder":
        def failure(error: Exception) -> str:
            return f"Cannot keep checkpoints in {self.path}: {getattr(error, 'strerror', error)}."

        meeting = Meeting(CheckpointError)
        with contextlib.ExitStack() as lock:
            with meeting.failing_together(failure):
                self.path.mkdir(parents=True, exist_ok=True)
                if jax.process_index() == 0:
                    lock.enter_context(locked(self.path))
                meeting.share()
            try:
                with meeting.failing_together(failure):
                    meeting.require_shared(self.path)
            except CheckpointError as error:
                self._refusal = error
            self._lock = lock.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def require_writable(self) -> None:
        """A run that has no step left to take may still be read from a read-only folder."""
        if self._refusal:
            raise self._refusal

    def _checkpoints(self) -> dict[int, Path]:
        names = ((re.fullmatch(r"step_(\d+)", path.name), path) for path in self.path.iterdir())
        return dict(sorted((int(found[1]), path) for found, path in names if found))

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

        restored = store.read(folder, manifest, state, make_room if donate else None)
        self._newest = step
        self._set_aside(damaged, step)
        if len(positions) == jax.process_count():
            return restored, positions[jax.process_index()]
        return restored, Position(positions[0].epoch, positions[0].batch)

    def _set_aside(self, damaged: Mapping[Path, str], step: int) -> None:
        """Renames damaged checkpoints. They would count as newest, and be pruned or replaced."""
        for folder, cause in damaged.items():
            names = (f"{folder.name}.damaged{n or ''}" for n in itertools.count())
            aside = next(name for name in names if not (self.path / name).exists())
            moves = jax.process_index() == 0 and not self._refusal
            if moves:
                folder.rename(self.path / aside)
            kept = f" The damaged one is kept as {aside}." if moves else ""
            warnings.warn(f"Resuming from step {step} instead. {cause}{kept}", stacklevel=4)

    def save(self, state: TrainState, position: Position, is_finite: bool) -> None:
        """Starts a save. `is_finite` says whether `opt_state` and `model_state` stayed finite."""
        if state.step != self._newest:
            self.wait()
            positions = Meeting(CheckpointError).share(dataclasses.asdict(position))
            notes = {"positions": positions, "is_finite": is_finite}
            folder = self.path / f"step_{state.step:08d}"
            self._saving = store.start_saving(folder, state, notes, self._drop_old)
            self._newest = state.step

    def check(self) -> None:
        """Raises if the last save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _drop_old(self) -> None:
        """Keeps the last `keep` checkpoints, and the newest one whose whole state is finite."""
        found = [x for x in self._checkpoints().values() if (x / folders.MANIFEST).is_file()]
        spared = next(filter(_is_finite, reversed(found)), None)
        for folder in found[: -self._keep]:
            if folder != spared:
                folders.remove(folder)
        for unfinished in self.path.glob(".step_*.saving"):
            shutil.rmtree(unfinished, ignore_errors=True)


def _newest_whole(found: Mapping[int, Path]) -> tuple[int, folders.Manifest, dict[Path, str]]:
    """The newest undamaged checkpoint's step and manifest, and the fault of each later one."""
    damaged: dict[Path, str] = {}
    for step, folder in reversed([*found.items()]):
        try:
            return step, folders.find(folder)[1], damaged
        except folders.DamagedCheckpointError as error:
            damaged[folder] = str(error).removesuffix(f" {folders.CHECKPOINT.remedy}")
    raise CheckpointError(
        f"{next(iter(damaged.values()))} No earlier checkpoint can take its place. Copy it again, "
        "or use another checkpoint_dir to start anew."
    )


def _is_finite(folder: Path) -> bool:
    try:
        return bool(folders.read_manifest(folder).notes.get("is_finite", True))
    except CheckpointError:
        return False
