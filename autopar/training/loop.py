"""The loop of `Engine.fit`."""

import collections
import contextlib
import dataclasses
import itertools
import math
import signal
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import jax

from autopar.errors import NonFiniteError
from autopar.runtime.arrays import gather
from autopar.training import prefetch
from autopar.training.finite import NonFinite
from autopar.training.position import Fed, Position, read, rereads
from autopar.training.progress import Progress
from autopar.training.run_folder import RunFolder
from autopar.training.runner import EngineSteps
from autopar.training.state import TrainState
from autopar.training.steps import scalars
from autopar.training.stopping import Stopping

Callback = Callable[[TrainState, dict[str, Any]], Any]
# The host runs at most this many steps ahead of the devices.
_MOST_UNREAD = 4
_REREADING = (
    "Reading the {} earlier pass(es) again, in case they shuffle the next. A loader with "
    "state_dict and load_state_dict is spared that."
)


class History(dict[str, list[Any]]):
    """For `"step"`, `"loss"` and each scalar of `aux`, its value at every step of one `fit`.

    Attributes:
        interrupted: Whether Ctrl-C ended the run early.
    """

    interrupted: bool = False


@dataclasses.dataclass
class FitLoop:
    """One call of `fit`. `state` is always the newest, since a step may donate the one before."""

    state: TrainState
    runner: EngineSteps
    callbacks: Sequence[Callback]
    folder: RunFolder | None
    save_every: int
    stop_on_nonfinite: bool
    at_first: NonFinite
    history: History = dataclasses.field(default_factory=lambda: History(step=[], loss=[]))
    _unread: collections.deque[Any] = dataclasses.field(default_factory=collections.deque)

    def run(
        self,
        batches: Iterable[Any],
        start: Position,
        steps: int | None,
        epochs: int | None,
        log_every: int | None,
    ) -> None:
        first = self.state.step
        left = None if steps is None else max(steps - first, 0)
        items = read(batches, start, epochs, is_saved=bool(self.folder))
        reader = prefetch.ReadAhead(itertools.islice(items, left))
        progress = Progress(first, _last_step(batches, first, start, steps, epochs), log_every)
        with contextlib.closing(reader), Stopping() as stopping:
            try:
                with progress:
                    if self.folder and start.batch:
                        progress.say(f"Resuming after step {first}, from {self.folder.path}")
                    if rereads(batches, start) and left != 0:
                        progress.say(_REREADING.format(start.epoch))
                    self._train(reader.items(stopping.is_asked_alone), progress, stopping)
            except BaseException as error:
                error.state, error.history = self.state, self.history  # type: ignore[attr-defined]
                error.add_note(f"The exception's .state is that after step {self.state.step}.")
                raise
            finally:
                if self.folder:
                    self.folder.wait()
        if start.batch and self.state.step == first and steps is None:
            warnings.warn(
                f"No step ran: the checkpoint of step {first} has finished epochs={epochs}, which "
                "count from the start of the run. Raise epochs, or use another checkpoint_dir.",
                stacklevel=3,
            )
        if not stopping.signal and self.state.step > first:
            _warn_of_unmerged(self.state)
        if stopping.signal:
            saved = f", and saved in {self.folder.path}" if self.folder else ""
            progress.say(f"Stopped after step {self.state.step}{saved}")
        if stopping.signal == signal.SIGTERM:
            raise SystemExit(128 + signal.SIGTERM)
        self.history.interrupted = bool(stopping.signal)

    def _train(self, reader: Iterable[Fed], progress: Progress, stopping: Stopping) -> None:
        fed = None
        for fed in reader:
            if self.folder:
                self.folder.require_writable()
            # The devices are still on earlier steps, so this transfer runs beside them.
            self.state, metrics = self.runner.step(
                self.state, self.runner.place(self.state, fed.batch)
            )
            self._unread.append((self.state.step, scalars(metrics), prefetch.size_of(fed.batch)))
            self._read_metrics(progress, _MOST_UNREAD)
            answers = [callback(self.state, metrics) for callback in self.callbacks]
            if self.folder:
                self.folder.check()
            if self.folder and self.state.step % self.save_every == 0:
                self._save(fed, progress)
            if stopping.is_asked() or any(map(_is_true, answers)):
                break
        self._read_metrics(progress, 0)
        if fed:
            self._save(fed, progress)
        if self.folder:
            self.folder.wait()
        if not stopping.signal:
            stopping.is_asked(is_last=True)

    def _save(self, fed: Fed, progress: Progress) -> None:
        """Checks the weights, then saves. Even a step with a finite loss can leave NaNs in them."""
        self._read_metrics(progress, 0)
        now, step = NonFinite.of(self.state), self.state.step
        if found := now.in_weights(self.at_first):
            self._report(step, f"Step {step} left {found} in the weights.")
        elif self.folder:
            self.folder.save(self.state, fed.position_to_save(), now.others <= self.at_first.others)

    def _read_metrics(self, progress: Progress, most_left: int) -> None:
        """Records the finished steps, and waits until at most `most_left` are still unread."""
        unread = self._unread
        while unread and (len(unread) > most_left or unread[0][1]["loss"].is_ready()):
            step, metrics, examples = unread.popleft()
            values = {"step": step, **{name: number(x) for name, x in metrics.items()}}
            for name, value in values.items():
                self.history.setdefault(name, []).append(value)
            progress.advance(step, values["loss"], examples)
            if not math.isfinite(values["loss"]):
                self._report(step, f"The loss is {values['loss']} at step {step}.")

    def _report(self, step: int, problem: str) -> None:
        if not self.stop_on_nonfinite:
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
            return
        raise NonFiniteError(
            f"{problem} Nothing later was saved. Look at that batch, or lower the learning rate. "
            "If the optimizer skips such steps, pass stop_on_nonfinite=False.",
            step,
        )


def _warn_of_unmerged(state: TrainState) -> None:
    import optax

    def is_merger(node: Any) -> bool:
        return isinstance(node, optax.MultiStepsState)

    for merger in filter(is_merger, jax.tree.leaves(state.opt_state, is_leaf=is_merger)):
        if count := int(gather(merger.mini_step)):
            warnings.warn(
                f"The run ended inside a group of merged gradients, so its last {count} batch(es) "
                "have not changed the weights. Their gradients wait in state.opt_state, and count "
                "if the run goes on. To use all, run a multiple of k_steps steps.",
                stacklevel=4,
            )


def number(scalar: jax.Array) -> Any:
    """A scalar result as a Python number. Every process holds a copy."""
    return scalar.addressable_shards[0].data.item()


def _is_true(answer: Any) -> bool:
    """Only a boolean stops the run, and not whatever a logging call happens to return."""
    return answer is True or (getattr(answer, "dtype", None) == "bool" and bool(answer))


def _last_step(
    batches: Any, first: int, start: Position, steps: int | None, epochs: int | None
) -> int | None:
    ends = [] if steps is None else [steps]
    if epochs is not None and isinstance(batches, Sized):
        with contextlib.suppress(TypeError):  # Some loaders have a `__len__` that refuses.
            ends.append(first + len(batches) * (epochs - start.epoch) - start.batch)
    return min(ends, default=None)
