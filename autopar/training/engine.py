"""`Engine`: from a loss function and an optimizer to a training run."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.checkpoints import reading, store
from autopar.checkpoints.paths import PathLike
from autopar.cost.time import Estimate
from autopar.errors import ArgumentError, require_count
from autopar.ir.program import Program
from autopar.layout.constraint import Layout
from autopar.layout.mesh import ProcessMesh
from autopar.options.choice import Choice
from autopar.options.strategy import Strategy, as_strategy
from autopar.report.plan import Plan
from autopar.runtime.arrays import gather
from autopar.runtime.shards import unshared
from autopar.stored_array import StoredArray
from autopar.training import evaluation, prefetch, steps
from autopar.training.finite import NonFinite
from autopar.training.loop import Callback, FitLoop, History, Logger
from autopar.training.position import Position
from autopar.training.run_folder import RunFolder
from autopar.training.runner import EngineSteps
from autopar.training.state import TrainState, take_apart

_SAVE_EVERY, _KEEP = 1000, 3


class Engine:
    """Builds a training step, runs it under `parallelize`, and keeps a long run safe.

    Args:
        loss_fn: Takes the model and a batch, and returns the loss or `(loss, aux)`. If it has a
            parameter `key`, that is a new key each step; `train` is `False` in `evaluate`. An entry
            of `aux` that is named like one of the model's Linen collections replaces it.
        optimizer: An optax optimizer.
        mesh: As for `parallelize`.
        strategy: As for `parallelize`, with the sections `amp` and `gradient_merge` too.
        shardings: As for `parallelize`. Paths start with `params`, `model_state` or `opt_state`.
        trainable: An NNX filter; or keys of the model's dict; or glob patterns over its dotted
            paths, as in `"*.lora_*"`. The default is `nnx.Param`, the key `"params"`, or else every
            float array.
        donate: Whether `step` and `fit` reuse the memory of the state, which deletes it.
        passes: As for `parallelize`.
        choice: As for `parallelize`.
        roles: As for `parallelize`.

    >>> import optax
    >>> from autopar import make_mesh
    >>> loss_fn = lambda w, batch: ((batch @ w - 1) ** 2).mean()
    >>> engine, batch = Engine(loss_fn, optax.sgd(0.1), make_mesh(dp=2)), np.ones((4, 3))
    >>> state, metrics = engine.step(engine.init(lambda: jnp.zeros(3), batch), batch)
    >>> state.step, float(metrics["loss"])
    (1, 1.0)
    """

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        mesh: ProcessMesh | jax.sharding.Mesh | None = None,
        strategy: Strategy | Mapping[str, Any] | None = None,
        *,
        shardings: Mapping[str, Layout] | None = None,
        trainable: Any = None,
        donate: bool = True,
        passes: Sequence[Callable[[Program], Program]] = (),
        choice: Choice | str | os.PathLike[str] | None = None,
        roles: Mapping[str, str] | None = None,
    ) -> None:
        strategy = as_strategy(strategy)
        self._loss_fn, self._strategy = steps.UsersFunction("loss_fn", loss_fn), strategy
        self._optimizer = steps.full_optimizer(optimizer, strategy)
        self._trainable, self._donate = trainable, donate
        step = steps.training_step(self._loss_fn, self._optimizer, self._strategy)
        options = {"mesh": mesh, "shardings": shardings, "passes": passes, "choice": choice}
        self._runner = EngineSteps(step, strategy, donate, roles=roles, **options)

    def init(
        self, model: Any, batch: Any = None, *, source: Any = None, seed: int = 0
    ) -> TrainState:
        """The state before the first step, with each device computing only its own shards.

        Args:
            model: A function that makes the model, and gets `source` or else a key if it has a
                parameter. Or the model itself, which is copied: weights, Linen variables, or an NNX
                or Equinox module.
            batch: A batch, or its shapes. Without it, the state is whole until the first step.
            source: Arrays to make the model from, such as `open_safetensors` gives.
            seed: Decides the keys of the model and of the steps.
        """
        make, source, key = self._maker(model, source, seed)
        if batch is None:
            source = jax.tree.map(lambda x: gather(x) if isinstance(x, StoredArray) else x, source)
            return _as_state(jax.tree.map(lambda x: unshared(jnp.asarray(x)), make(source)), key)
        rest = key, np.uint32(0), batch
        state = _as_state(self._runner.train.init(make, *rest, source=source), key)
        self._runner.settle_on(state, batch)
        return state

    def _maker(self, model: Any, source: Any, seed: int) -> tuple[Callable[[Any], Any], Any, Any]:
        """A function from arrays to the parts of the state; those arrays; and the run's key."""
        model_key, key = jax.random.split(jax.random.key(seed))
        is_function = callable(model) and jax.tree_util.all_leaves([model])
        if source is not None and not is_function:
            raise ArgumentError("With source, model must be a function that takes it.")

        def make(given: Any) -> Any:
            if is_function:
                takes_it = source is not None or _needs_argument(model)
                given = take_apart(model(given) if takes_it else model(), self._trainable)
            params, rest, skeleton = steps.settled(given)
            params = steps.master_weights(params, self._strategy.amp)
            return params, rest, steps.settled(self._optimizer.init(params)), skeleton

        if is_function:
            return make, model_key if source is None else source, key
        return make, take_apart(model, self._trainable), key

    def step(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Any]]:
        """Trains on one batch, without waiting. The metrics are `"loss"` and all of `aux`."""
        return self._runner.step(_checked(state), batch)[:2]

    def fit(
        self,
        state: TrainState,
        batches: Iterable[Any],
        *,
        steps: int | None = None,
        epochs: int | None = None,
        checkpoint_dir: PathLike | None = None,
        save_every: int | None = None,
        keep: int | None = None,
        callbacks: Sequence[Callback] = (),
        log_every: int | None = 100,
        stop_on_nonfinite: bool = True,
        eval_batches: Iterable[Any] | None = None,
        eval_every: int | None = None,
        eval_weight: str | None = None,
        keep_best: bool | str | Callable[[dict[str, Any]], Any] = False,
        loggers: Sequence[Logger] = (),
    ) -> tuple[TrainState, History]:
        """Trains until the data, `steps` or `epochs` run out, and gives the state and the history.

        On Ctrl-C it saves and returns. On SIGTERM it saves and exits with status 143.

        Args:
            state: Where to start, unless `checkpoint_dir` holds a step that is no earlier.
            batches: Any iterable. To resume exactly, it must give the same batches on every run.
            steps: The value of `state.step` at which to stop.
            epochs: The passes over the data: by default one, or as many as `steps` needs.
            checkpoint_dir: The folder to save in and resume from, which may be in a `gs://` bucket.
                It also gets the metrics, as JSON Lines and for TensorBoard.
            save_every: The steps between checkpoints, 1,000 by default. The last step is saved too.
            keep: How many checkpoints to keep, 3 by default.
            callbacks: Each gets the state and the metrics after every step. `True` ends the run.
            log_every: The steps between the lines of a log. `None` shows nothing, not even a bar.
            stop_on_nonfinite: With `False`, a loss that is not finite is only a warning.
            eval_batches: Data to `evaluate` on, at step 0 and after the last step.
            eval_every: The steps between further evaluations.
            eval_weight: The `weight` for `evaluate`.
            keep_best: Whether to also keep the checkpoint with the lowest evaluation loss. Or the
                name of another metric, or a function of the metrics, to keep lowest.
            loggers: Each gets a dict of Python numbers for every step that has ended, and for every
                evaluation. Only process 0 calls them, and the devices do not wait for them.

        Raises:
            NonFiniteError: The loss or the weights became NaN or infinite.
            CheckpointError: No checkpoint in the folder can be used, or none can be written.
        """
        _checked(state)
        counts = {"steps": steps, "epochs": epochs, "save_every": save_every, "keep": keep}
        _check_fit(batches, **counts, log_every=log_every, eval_every=eval_every)
        _require_functions(callbacks=callbacks, loggers=loggers)
        if checkpoint_dir is None and (save_every or keep or keep_best):
            raise ArgumentError(
                "keep_best, save_every and keep need checkpoint_dir, the folder to save in."
            )
        evaluated = self._evaluation(eval_batches, eval_every, steps, eval_weight, keep_best)
        folder = None if checkpoint_dir is None else RunFolder(checkpoint_dir, keep or _KEEP)
        at_first = NonFinite.of(state)
        with folder or contextlib.nullcontext():
            state, start = (folder and folder.resume(state, self._donate)) or (state, Position())
            options = callbacks, folder, save_every or _SAVE_EVERY, stop_on_nonfinite, at_first
            loop = FitLoop(state, self._runner, *options, evaluated, loggers)
            loop.run(batches, start, steps, epochs or (None if steps else 1), log_every)
        return loop.state, loop.history

    def _evaluation(
        self,
        batches: Iterable[Any] | None,
        every: int | None,
        last: int | None,
        weight: str | None,
        keep_best: Any,
    ) -> evaluation.Evaluation | None:
        if batches is None:
            if every or weight or keep_best:
                raise ArgumentError("eval_every, eval_weight and keep_best need eval_batches.")
            return None
        prefetch.require_batches(batches)
        if isinstance(batches, Iterator):
            raise ArgumentError(
                "eval_batches is read several times, but an iterator runs once. Pass a list or the "
                "loader itself."
            )
        if not isinstance(keep_best, bool | str) and not callable(keep_best):
            raise ArgumentError(
                f"keep_best must be True, a metric's name or a function, but is {keep_best!r}."
            )
        run = functools.partial(self.evaluate, batches=batches, weight=weight)
        return evaluation.Evaluation(
            run, every, last, "loss" if keep_best is True else keep_best or None
        )

    def evaluate(
        self, state: TrainState, batches: Iterable[Any], *, weight: str | None = None
    ) -> dict[str, Any]:
        """The mean of the loss and of each float scalar of `aux`, and the sum of each integer.

        NNX modules are in `eval` mode. Batches may have any size, and none is padded or dropped.

        Args:
            state: It is not changed.
            batches: Any iterable that ends.
            weight: The entry of `aux` by which to weigh a batch, such as a masked loss's count of
                tokens. The default is its number of examples.
        """
        step = steps.forward_step(self._loss_fn, self._strategy, is_loss=True)
        forward = self._runner.forward(None, step, _checked(state))
        return evaluation.average(forward, batches, weight)

    def predict(self, state: TrainState, batches: Iterable[Any], fn: Callable[..., Any]) -> Any:
        """`fn(model, batch)` for all the examples, joined into NumPy arrays.

        `fn` is called as the loss function is in `evaluate`.
        """
        step = steps.forward_step(steps.UsersFunction("fn", fn), self._strategy, is_loss=False)
        return evaluation.collect(self._runner.forward(fn, step, _checked(state)), batches)

    def plan(self, state: Any, batch: Any) -> Plan:
        """The training step's plan. `state` may be what `init` takes: then no device is needed."""
        if not isinstance(state, TrainState):
            make, source, key = self._maker(state, None, 0)
            state = _as_state(jax.eval_shape(make, source), key)
        return self._runner.planned(state, batch).plan

    def cost(self, state: Any, batch: Any) -> Estimate:
        """The predicted `seconds` and `peak_bytes` of a step. It takes what `plan` takes."""
        return self.plan(state, batch).estimate

    def compile(self, state: TrainState, batch: Any) -> dict[str, jax.stages.Compiled]:
        """Every executable of the training step, by name."""
        return self._runner.planned(_checked(state), batch).executor.executables

    def save(self, path: PathLike, state: TrainState, *, wait: bool = True) -> store.Saving:
        """Saves the whole state, as `ap.save` does."""
        return store.save(path, _checked(state), wait=wait)

    def load(self, path: PathLike, like: TrainState) -> TrainState:
        """The state that `save` or `fit` wrote, in the layout of `like`, which `init` gives."""
        return reading.restore(path, _checked(like))


def _as_state(parts: Any, key: jax.Array) -> TrainState:
    params, model_state, opt_state, skeleton = parts
    return TrainState(params, model_state, opt_state, 0, key, skeleton)


def _needs_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn).bind()
    except TypeError:
        return True
    return False


def _checked(state: Any) -> TrainState:
    if not isinstance(state, TrainState):
        raise ArgumentError(
            f"Expected the state that engine.init gives, but got a {type(state).__name__}. step "
            "and fit return a pair, with the state first."
        )
    return state


def _check_fit(batches: Any, **counts: int | None) -> None:
    prefetch.require_batches(batches)
    for name, count in counts.items():
        if count is not None:
            require_count(name, count, ArgumentError)
    if (counts["epochs"] or 1) > 1 and isinstance(batches, Iterator):
        raise ArgumentError(
            f"epochs={counts['epochs']} needs data that can be read again, but an iterator runs "
            "once. Pass the list or the loader itself."
        )


def _require_functions(**lists: Any) -> None:
    for name, given in lists.items():
        if not isinstance(given, list | tuple) or not all(map(callable, given)):
            raise ArgumentError(f"{name} must be a list of functions, but is {given!r}.")
