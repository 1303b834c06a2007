"""The loop of `Engine.fit`."""

import contextlib
import dataclasses
import itertools
import math
import signal
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence, Sized
from typing import Any

import jax

from autopar.checkpoints.meeting import Meeting
from autopar.errors import CheckpointError, NonFiniteError
from autopar.options.strategy import hardware_for
from autopar.runtime.arrays import gather
from autopar.training import facts, prefetch
from autopar.training.evaluation import Evaluation
from autopar.training.finite import NonFinite
from autopar.training.logs import RunLog
from autopar.training.meter import Meter, Record, Started, peak_flops
from autopar.training.position import Fed, Position, read, rereads
from autopar.training.progress import Progress
from autopar.training.run_folder import RunFolder
from autopar.training.runner import EngineSteps
from autopar.training.state import TrainState
from autopar.training.steps import scalars
from autopar.training.stopping import Stopping

Callback = Callable[[TrainState, dict[str, Any]], Any]
Logger = Callable[[Record], Any]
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
        records: For each step, its line of the log, which adds its speed and any evaluation.
        best: The folder of the run's best checkpoint, if `keep_best` was given.
    """

    interrupted: bool = False
    records: Sequence[Record] = ()
    best: str | None = None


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
    evaluation: Evaluation | None
    loggers: Sequence[Logger]

    def __post_init__(self) -> None:
        self.history, self._meter = History(step=[], loss=[]), Meter()
        self.history.records = self._records = list[Record]()
        self._log: RunLog | None = None
        self._flops: dict[Hashable, int] = {}
        self._frozen: set[int] | None = None
        self._evaluated: int | None = None
        self._best = math.inf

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
                if self._log:
                    self._log.close()
                if self.folder:
                    self.folder.wait()
        if self.folder and self.evaluation and self.evaluation.score:
            _, best = self.folder.best(self.evaluation.name)
            self.history.best = str(best) if best else None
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
        for count, fed in enumerate(reader):
            if not count:
                self._begin(fed.batch, progress)
            metrics = self._step(fed.batch)
            self._read_metrics(progress, _MOST_UNREAD)
            score = None
            if self.evaluation and self.evaluation.is_due(self.state.step):
                values, score = self._evaluate(progress)
                metrics = {**metrics, **values}
            is_done = self._call_back(metrics)
            if self.folder:
                self.folder.check()
            if self.folder and (self.state.step % self.save_every == 0 or score is not None):
                self._save(fed, progress, score)
            if stopping.is_asked() or is_done:
                break
        self._read_metrics(progress, 0)
        if fed:
            score, is_evaluated = None, self._evaluated == self.state.step
            if self.evaluation and not is_evaluated and not stopping.is_asked(is_last=True):
                _, score = self._evaluate(progress)
            self._save(fed, progress, score)
        if self.folder:
            self.folder.wait()
        if not stopping.signal:
            stopping.is_asked(is_last=True)  # Sets `signal` if one arrived during the last save.

    def _begin(self, batch: Any, progress: Progress) -> None:
        """Opens the log. A new run is evaluated at step 0, so a broken evaluation fails early."""
        if self.folder:
            self.folder.require_writable()
            self._best = self.folder.best(self.evaluation.name if self.evaluation else None)[0]
            if jax.process_index() == 0:
                self._log = RunLog(self.folder.path, self.state.step)
        if self.evaluation and not self.state.step:
            self.runner.settle_once(self.state, batch)
            self._evaluate(progress)

    def _step(self, batch: Any) -> dict[str, Any]:
        leaves, tree = jax.tree.flatten(batch)
        kind = tree, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if (flops := self._flops.get(kind)) is None:
            planned = self.runner.planned(self.state, batch)
            arrays = jax.tree.leaves((self.state.params, self.state.model_state))
            frozen, request = facts.frozen_leaves(planned, len(arrays)), planned.request
            self._frozen = frozen if self._frozen is None else self._frozen & frozen
            self._flops[kind] = facts.model_flops(planned)
            self._meter.peak_flops = peak_flops(hardware_for(request.strategy), request.mesh.size)
        # The devices are still on earlier steps, so this transfer runs beside them.
        placed = self.runner.place(self.state, batch)
        self.state, metrics, grad_norm = self.runner.step(self.state, placed)
        examples = prefetch.size_of(batch)
        self._meter.add(Started(self.state.step, scalars(metrics), grad_norm, examples, flops))
        return metrics

    def _call_back(self, metrics: dict[str, Any]) -> bool:
        """Whether a callback ends the run. One may also have put new weights into the state."""
        if not self.callbacks:
            return False
        before = jax.tree.leaves(self.state) if self.folder and self._frozen else ()
        answers = [callback(self.state, metrics) for callback in self.callbacks]
        if self.folder and self._frozen:
            after = jax.tree.leaves(self.state)
            if len(after) != len(before):
                self._frozen = set()
            elif any(after[i] is not before[i] for i in self._frozen):
                self.folder.is_frozen_saved = False
        return any(map(_is_true, answers))

    def _evaluate(self, progress: Progress) -> tuple[Record, float | None]:
        """The evaluation's metrics, and its score if that is the best so far."""
        assert self.evaluation
        self._read_metrics(progress, 0)
        step = self._evaluated = self.state.step
        values, score = self.evaluation(self.state)
        progress.evaluated(step, values)
        self._publish({"step": step, **values})
        self._meter.restart()
        if score is None or not step:
            return values, None
        # Scores may differ by rounding, so all processes use one score and agree on saving.
        score = Meeting(CheckpointError).share(score)[0]
        if not score < self._best:
            return values, None
        self._best = score
        return values, score

    def _save(self, fed: Fed, progress: Progress, score: float | None = None) -> None:
        """Checks the weights, then saves. Even a step with a finite loss can leave NaNs in them."""
        self._read_metrics(progress, 0)
        now, step = NonFinite.of(self.state), self.state.step
        if found := now.in_weights(self.at_first):
            self._report(step, f"Step {step} left {found} in the weights.")
        elif self.folder:
            if self._log:
                self._log.flush()
            scores = {self.evaluation.name: score} if self.evaluation and score is not None else {}
            is_finite = now.others <= self.at_first.others
            self.folder.save(
                self.state, fed.position_to_save(), is_finite, self._frozen or (), scores
            )
        self._meter.restart()

    def _read_metrics(self, progress: Progress, most_left: int) -> None:
        """Records the finished steps, and waits until at most `most_left` are still unread."""
        for started, record in self._meter.finished(most_left):
            for name in ("step", *started.scalars):
                self.history.setdefault(name, []).append(record[name])
            self._publish(record)
            progress.advance(record)
            if not math.isfinite(record["loss"]):
                self._report(started.step, f"The loss is {record['loss']} at step {started.step}.")

    def _publish(self, record: Record) -> None:
        if self._records and self._records[-1]["step"] == record["step"]:
            self._records[-1] |= record
        else:
            self._records.append(dict(record))
        if self._log:
            self._log.write(record)
        if jax.process_index() == 0:
            for logger in self.loggers:
                logger(dict(record))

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
