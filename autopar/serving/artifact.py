"""An artifact's folder: a manifest, executables with their StableHLO, and safetensors files.

The stored format calls an executable a script: the manifest lists them under `"scripts"`, and
their files are `script0.json`, `script0.0.stablehlo` and so on.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autopar.checkpoints import folder as folders
from autopar.checkpoints.leaves import host_data
from autopar.checkpoints.manifests import Format
from autopar.checkpoints.meeting import Meeting
from autopar.checkpoints.paths import PathLike, as_folder
from autopar.errors import ExportError
from autopar.ir import compat
from autopar.ir.program import Value, is_key
from autopar.layout.dist_attr import TensorDistAttr
from autopar.layout.mesh import ProcessMesh, make_mesh
from autopar.runtime.arrays import gather
from autopar.runtime.compile import buffer_type
from autopar.runtime.executable import RUN, BufferType, Executable, Instruction
from autopar.stored_array import STORABLE, open_safetensors
from autopar.waiting import waiting

MANIFEST = "manifest.json"
ARTIFACT = Format(
    name="autopar export",
    version=1,
    manifest=MANIFEST,
    noun="artifact",
    remedy="Copy or export it again.",
    error=ExportError,
)
PLATFORMS = ("cpu", "cuda", "tpu")
# Weights pass through the host's memory one file at a time.
_FILE_BYTES = 1 << 30
# The fields of an `Executable` that are stored as they are.
_ENDS = ("arguments", "results", "donated", "on_host")
# JAX's PRNG implementations. Each has a key dtype of its own.
_GENERATORS = ("threefry2x32", "rbg", "unsafe_rbg")


def target_folder(path: PathLike) -> Path:
    """The folder to write. It may hold an earlier artifact, or else only hidden files."""
    folder = as_folder(path, ExportError)
    if folder.is_file() or any(folder.glob("[!.]*")):
        try:
            ARTIFACT.read(folder, any_version=True)
        except ExportError:
            raise ExportError(
                f"{folder} exists and is no artifact, so it is left alone. Choose another path."
            ) from None
    return folder


class Writer:
    """Fills a hidden folder, which takes the artifact's place only once it is whole.

    With several processes, all gather the weights and write, but only process 0's folder is kept.
    """

    def __init__(self, folder: Path, mesh: ProcessMesh, platforms: Sequence[str]) -> None:
        self._folder, self._mesh, self._platforms = folder, mesh, platforms
        self._tensors: dict[Any, str] = {}
        self._pending: dict[str, np.ndarray] = {}
        self._files: dict[str, Any] = {}
        self._executables = 0

    def __enter__(self) -> "Writer":
        try:
            self._folder.parent.mkdir(parents=True, exist_ok=True)
            prefix = f"{folders.staging_of(self._folder).name}."
            self._scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=self._folder.parent))
        except OSError as error:
            raise ExportError(f"Cannot write {self._folder}: {error}.") from error
        (self._scratch / "artifact").mkdir()  # Unlike its parent, it has the usual permissions.
        return self

    def __exit__(self, _: Any, error: Any, traceback: Any) -> None:
        shutil.rmtree(self._scratch, ignore_errors=True)
        if isinstance(error, OSError):
            raise ExportError(f"Cannot write {self._folder}: {error}.") from error

    def tensor(self, name: str, leaf: Any) -> list[str]:
        """Stores an array, unless an equal one is stored. Gives its name and its dtype."""
        array = gather(leaf if hasattr(leaf, "dtype") else jnp.asarray(leaf))
        dtype: Any = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
        data = np.asarray(host_data(array), None if is_key(dtype) else dtype, order="C")
        if data.dtype.name not in STORABLE:
            raise ExportError(
                f"{name} is {dtype}, which cannot be stored. Cast it to one of "
                f"{', '.join(STORABLE)}, or pass it at each call."
            )
        digest = hashlib.sha256(data.reshape(-1).view(np.uint8).data).digest()
        content = data.shape, data.dtype, digest
        if content not in self._tensors:
            if name in self._tensors.values() or name == "__metadata__":
                name = f"{name}#{len(self._tensors)}"
            self._tensors[content] = name
            self._pending[name] = data
            if sum(x.nbytes for x in self._pending.values()) >= _FILE_BYTES:
                self._write_tensors()
        return [self._tensors[content], str(dtype)]

    def executable(self, executable: Executable, symbols: Mapping[str, Any]) -> dict[str, Any]:
        """Stores an executable with its functions and constants. Gives its manifest entry."""
        stem, self._executables = f"script{self._executables}", self._executables + 1
        functions = []
        for run in (x for x in executable.instructions if x.kind == RUN):
            types = [executable.buffers[i].struct(symbols) for i in run.inputs]
            try:
                with compat.no_ambient_mesh(), _without_tracebacks(), waiting("exporting"):
                    jitted = executable.jit(run)
                    exported = jax.export.export(jitted, platforms=self._platforms)(*types)
                data = exported.serialize()
            except (NotImplementedError, ValueError) as error:
                raise ExportError(
                    f"JAX cannot export the function for {', '.join(self._platforms)}: {error}\n"
                    'If an op exists on some platforms only, name those, as in platforms=["cuda"].'
                ) from error
            functions.append(self._write(f"{stem}.{run.function}.stablehlo", data))
        text = json.dumps(_to_json(executable, self._mesh), separators=(",", ":"))
        file = self._write(f"{stem}.json", text.encode())
        sizes = dict(executable.sizes)
        constants = [self.tensor(f"{stem}.{i}", x) for i, x in enumerate(executable.constants)]
        return {"sizes": sizes, "file": file, "functions": functions, "constants": constants}

    def commit(self, kind: str, content: Mapping[str, Any]) -> None:
        """Writes the manifest, verifies all the files, and moves the folder into place."""
        self._write_tensors()
        mesh = list(zip(self._mesh.dim_names, self._mesh.shape, strict=True))
        manifest = {"kind": kind, "jax": jax.__version__, "x64": jax.enable_x64.value}
        manifest |= {"platforms": self._platforms, "mesh": mesh, **content, "files": self._files}
        written, meeting = self._scratch / "artifact", Meeting(ExportError)
        with meeting.failing_together(lambda error: f"Cannot write {self._folder}: {error}."):
            (written / MANIFEST).write_text(ARTIFACT.sealed(manifest), encoding="utf-8")
            if jax.process_index() == 0:
                _opened(written, _manifest(written), verify=True)
                folders.replace(written, self._folder, ARTIFACT)
            meeting.share()

    def _write_tensors(self) -> None:
        import safetensors.numpy

        if self._pending:
            count = sum(name.endswith(".safetensors") for name in self._files)
            self._write(f"weights{count}.safetensors", safetensors.numpy.save(self._pending))
            self._pending = {}

    def _write(self, name: str, data: Any) -> str:
        (self._scratch / "artifact" / name).write_bytes(data)
        self._files[name] = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        return name


class Artifact:
    """A folder whose files have been checked, and the devices that will run it."""

    def __init__(self, path: PathLike, devices: Sequence[Any] | None, verify: bool) -> None:
        self.folder = folders.latest(as_folder(path, ExportError), MANIFEST)
        self.manifest = manifest = _manifest(self.folder)
        self.mesh = self._mesh(dict(manifest["mesh"]), devices)
        # Everything is open from here on, so a later export to this folder changes nothing.
        self._data, self._tensors = _opened(self.folder, manifest, verify)

    def tensor(self, name: str, dtype: str) -> Any:
        """A stored array, of which each device will read only its shard. Keys are read at once."""
        stored = self._tensors[name]
        if not is_key(dtype_named(dtype)):
            return stored
        return jax.random.wrap_key_data(gather(stored), dtype=dtype_named(dtype))

    def executable(self, entry: Mapping[str, Any]) -> Executable:
        functions = [self._function(name) for name in entry["functions"]]
        constants = [self.tensor(*stored) for stored in entry["constants"]]
        found = _from_json(json.loads(self._data[entry["file"]]), self.mesh)
        return dataclasses.replace(found, functions=functions, constants=constants)

    def _function(self, name: str) -> Callable[..., Any]:
        try:
            exported = jax.export.deserialize(bytearray(self._data[name]))
            exported.mlir_module()
            oldest = jax.export.minimum_supported_calling_convention_version
            if exported.calling_convention_version < oldest:
                raise ValueError(f"its calling convention is older than version {oldest}")
        except Exception as error:
            raise ExportError(
                f"JAX {jax.__version__} cannot read {self.folder / name}, which JAX "
                f"{self.manifest['jax']} wrote ({error}). JAX promises to read programs for six "
                "months. Load it under that JAX, or call ap.export again with the model's code: "
                f"ap.open_safetensors({str(self.folder)!r}) still gives the weights."
            ) from error
        return exported.call

    def _mesh(self, sizes: Mapping[str, int], devices: Sequence[Any] | None) -> ProcessMesh:
        mesh, known = make_mesh(**sizes), jax.devices()
        needs = f"{self.folder} was exported for the mesh {mesh}, of {mesh.size} device(s), but"
        if devices is None and mesh.size > len(known):
            raise ExportError(
                f"{needs} JAX sees {len(known)}. Export it for another mesh, or call "
                f"ap.simulate_devices({mesh.size}) before JAX starts."
            )
        if devices is not None:
            ids = [known.index(device) for device in np.ravel(devices) if device in known]
            if len({*ids}) != mesh.size or len(ids) != np.size(devices):
                raise ExportError(f"{needs} devices has {len({*ids})} of jax.devices(): {devices}.")
            mesh = ProcessMesh(np.reshape(ids, mesh.shape), mesh.dim_names)
        if (platform := jax.export.default_export_platform()) not in self.manifest["platforms"]:
            raise ExportError(
                f"{self.folder} was exported for {', '.join(self.manifest['platforms'])}, but this "
                f"machine has {platform}. Export it with that among its platforms."
            )
        return mesh


def _opened(
    folder: Path, manifest: Mapping[str, Any], verify: bool
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Checks the files. Gives the bytes of each executable's files, and the unread weights."""
    data, tensors = dict[str, bytes](), dict[str, Any]()
    for name, written in manifest["files"].items():
        is_weights = name.endswith(".safetensors")
        ARTIFACT.require_file(folder, name, written["bytes"])
        if verify or not is_weights:
            ARTIFACT.require_checksum(folder, name, written["sha256"])
        if is_weights:
            tensors |= open_safetensors(folder / name)
        else:
            data[name] = (folder / name).read_bytes()
    return data, tensors


@contextlib.contextmanager
def _without_tracebacks() -> Iterator[None]:
    """Tracebacks would put the paths of the user's files into the StableHLO."""
    option = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, option)
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        what = f"{folder} has no {MANIFEST}" if folder.is_dir() else f"There is no folder {folder}"
        raise ExportError(f"{what}. Pass the path that ap.export was given.")
    manifest = ARTIFACT.read(folder)
    _require_inside(folder, manifest["files"])
    ARTIFACT.require_seal(folder, manifest)
    if manifest["x64"] and not jax.enable_x64.value:
        raise ExportError(f"{folder} was exported with jax_enable_x64. Turn that on to load it.")
    return manifest


def _require_inside(folder: Path, files: Mapping[str, Any]) -> None:
    # A model hub's cache holds links to one folder of blobs, the manifest's among them.
    owners = folder, (folder / MANIFEST).resolve().parent
    for name in files:
        is_plain = re.fullmatch(r"\w[\w.]*", name, re.ASCII)
        if not is_plain or (folder / name).resolve().parent not in owners:
            raise ExportError(
                f"The manifest of {folder} points outside its folder, at {name!r}. Nothing was "
                "read. An artifact's files must lie beside its manifest."
            )


def _to_json(executable: Executable, mesh: ProcessMesh) -> dict[str, Any]:
    """An executable without its functions and constants. Devices are numbered as in `mesh`.

    A buffer is stored as the array that holds it, with its padding and its partial terms.
    """
    meshes = list(dict.fromkeys(buffer.attr.mesh for buffer in executable.buffers))
    places = {device: i for i, device in enumerate(mesh.process_ids)}
    buffers = []
    for value, attr in executable.buffers:
        shape = value.shape if attr.is_replicated else buffer_type(value, attr).shape
        dims = [tuple(attr.partial), *attr.dims_mapping] if attr.partial else [*attr.dims_mapping]
        buffers.append([shape, str(value.dtype), meshes.index(attr.mesh), dims])
    return {
        "sizes": dict(executable.sizes),
        "meshes": [[m.dim_names, m.shape, [places[i] for i in m.process_ids]] for m in meshes],
        "buffers": buffers,
        **{key: getattr(executable, key) for key in _ENDS},
        "instructions": [instruction[:5] for instruction in executable.instructions],
    }


def _from_json(data: Mapping[str, Any], mesh: ProcessMesh) -> Executable:
    ids = np.array(mesh.process_ids)
    meshes = [ProcessMesh(ids[at].reshape(shape), names) for names, shape, at in data["meshes"]]
    buffers = [
        BufferType(Value(tuple(shape), dtype_named(dtype)), TensorDistAttr(meshes[i], dims))
        for shape, dtype, i, dims in data["buffers"]
    ]
    instructions = [Instruction(k, (*a,), (*b,), *rest) for k, a, b, *rest in data["instructions"]]
    ends = {key: data.get(key, ()) for key in _ENDS}
    return Executable(data["sizes"], buffers, instructions=instructions, **ends)


@functools.cache
def dtype_named(name: str) -> Any:
    """The dtype whose `str` is `name`."""
    if not name.startswith("key<"):
        return jnp.dtype(name)
    makers = (functools.partial(jax.random.key, 0, impl=impl) for impl in _GENERATORS)
    return next(d for d in (jax.eval_shape(make).dtype for make in makers) if str(d) == name)
