"""Lets the processes that write or read one folder wait for each other, and fail together."""

import contextlib
import itertools
import json
import secrets
from collections.abc import Callable, Iterator
from typing import Any

import jax

from autopar.checkpoints import paths
from autopar.errors import AutoparError
from autopar.layout.topology import is_distributed

TIMEOUT_SECONDS = 3600
_numbers = itertools.count()


class Meeting:
    """A series of barriers that use no device, so that they can run beside the steps.

    A process that fails comes to the next barrier with its error, and there all raise. All
    processes must make their meetings in the same order.
    """

    def __init__(self, error: type[AutoparError]) -> None:
        self._name, self._error = f"autopar/{next(_numbers)}", error
        self._count = 0
        self._failure: AutoparError | None = None

    def share(self, value: Any = None) -> list[Any]:
        """Waits for all the processes, and gives the values of those that have one, as JSON."""
        notes = self._exchange(None if value is None else {"value": value})
        for process, note in notes.items():
            if "error" in note:
                self._failure = self._error(f"{note['error']} (That was in process {process}.)")
                raise self._failure
        return [note["value"] for note in notes.values()]

    @contextlib.contextmanager
    def failing_together(self, describe: Callable[[Exception], str]) -> Iterator[None]:
        """Raises this block's error in the others at their next `share`, so it must end in one."""
        try:
            yield
        except Exception as error:
            if self._failure:
                raise self._failure from None
            is_ours = isinstance(error, AutoparError)
            message = str(error) if is_ours else describe(error)
            self._exchange({"error": message})
            if is_ours:
                raise
            raise self._error(message) from error

    def token(self) -> str:
        """A random name that all the processes agree on."""
        return self.share(secrets.token_hex(8) if jax.process_index() == 0 else None)[0]

    def require_shared(self, folder: paths.Place) -> None:
        """Raises unless all the processes can write in `folder`, and see the same one."""
        if not paths.is_bucket(folder):
            folder.mkdir(parents=True, exist_ok=True)
        (own := folder / f".{secrets.token_hex(8)}").touch()
        try:
            (first,) = self.share(own.name if jax.process_index() == 0 else None)
            paths.refresh(folder)
            if not (folder / first).exists():
                raise self._error(
                    f"Process {jax.process_index()} does not see the files of process 0 in "
                    f"{folder}, so each would keep only a part. Give all the same folder, on a "
                    "file system that they share or in a bucket."
                )
            self.share()
        finally:
            own.unlink(missing_ok=True)

    def _exchange(self, note: Any) -> dict[int, Any]:
        if not is_distributed():
            return {} if note is None else {0: note}
        import orbax.checkpoint as ocp

        client, self._count = ocp.multihost.get_jax_distributed_client(), self._count + 1
        key = f"{self._name}/{self._count}"
        if note is not None:
            client.key_value_set(f"{key}/{jax.process_index()}", json.dumps(note))
        client.wait_at_barrier(key, TIMEOUT_SECONDS * 1000)
        if jax.process_index() == 0:  # By now all have read the notes of the barrier before.
            client.key_value_delete(f"{self._name}/{self._count - 1}/")
        found = {int(k.rpartition("/")[2]): text for k, text in client.key_value_dir_get(f"{key}/")}
        return {process: json.loads(found[process]) for process in sorted(found)}
