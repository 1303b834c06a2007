"""Reads and checks the manifest of a folder: a checkpoint's, or an artifact's."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autopar.checkpoints import paths
from autopar.errors import AutoparError


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of folder, whose manifest is JSON with `format`, `version` and `files`.

    Attributes:
        version: The one that is written. All from 1 on are read.
        noun: What errors call such a folder.
        remedy: What to do about a damaged one.
        damage: The error for a damaged one, if it has its own.
    """

    name: str
    version: int
    manifest: str
    noun: str
    remedy: str
    error: type[AutoparError]
    damage: type[AutoparError] | None = None

    def damaged(self, folder: Path, cause: str) -> AutoparError:
        return (self.damage or self.error)(
            f"The {self.noun} {folder} is damaged: {cause}. {self.remedy}"
        )

    def read(self, folder: Path, any_version: bool = False) -> dict[str, Any]:
        try:
            content = json.loads((folder / self.manifest).read_bytes())
        except (OSError, ValueError) as error:
            if isinstance(error, OSError) and paths.is_bucket(folder):
                raise  # The network's faults are no damage.
            raise self.damaged(folder, f"its {self.manifest} cannot be read ({error})") from None
        if not isinstance(content, dict) or content.get("format") != self.name:
            cause = f'its {self.manifest} does not have the format "{self.name}"'
            raise self.damaged(folder, cause)
        if not any_version and content.get("version") not in range(1, self.version + 1):
            if any(self._is_sealed(content | {"version": n}) for n in range(self.version + 1)):
                raise self.damaged(folder, f"the format version in its {self.manifest} has changed")
            raise self.error(
                f"{folder} has format version {content.get('version')!r}, but this release reads "
                f"up to version {self.version}. Upgrade autopar."
            )
        if not isinstance(content.get("files"), dict):
            raise self.damaged(folder, f"its {self.manifest} has no files")
        return content

    def sealed(self, content: Mapping[str, Any]) -> str:
        """The text of a manifest, with its header and a checksum of itself."""
        content = json.loads(json.dumps({"format": self.name, "version": self.version, **content}))
        return json.dumps({**content, "sha256": _digest(content)}, indent=1) + "\n"

    def require_seal(self, folder: Path, content: Mapping[str, Any]) -> None:
        if not self._is_sealed(content):
            raise self.damaged(folder, f"its {self.manifest} does not match its checksum")

    @staticmethod
    def _is_sealed(content: Mapping[str, Any]) -> bool:
        return content.get("sha256") == _digest({k: x for k, x in content.items() if k != "sha256"})

    def require_checksum(self, folder: Path, name: str, checksum: str) -> None:
        if file_checksum(paths.within(folder, name)) != checksum:
            raise self.damaged(folder, f"its file {name} does not match its checksum")

    def require_file(self, folder: Path, name: str, size: int) -> None:
        if not (file := paths.within(folder, name)).is_file():
            raise self.damaged(folder, f"its file {name} is missing")
        if (found := paths.size_of(file)) != size:
            cause = f"its file {name} has {found:,} bytes, but was saved with {size:,}"
            raise self.damaged(folder, cause)

    def users_entries(self, folder: Path) -> list[str]:
        """What lies in the folder, and is not in its manifest."""
        try:
            own = {Path(name).parts[:1] for name in self.read(folder, any_version=True)["files"]}
        except self.error:
            own = set()
        own.add((self.manifest,))
        return [entry.name for entry in folder.iterdir() if (entry.name,) not in own]


def file_checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:  # `hashlib.file_digest` refuses a bucket's files.
        while chunk := file.read(1 << 22):
            digest.update(chunk)
    return digest.hexdigest()


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
