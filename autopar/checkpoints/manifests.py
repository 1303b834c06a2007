"""Reads and checks the manifest of a folder: a checkpoint's, or an artifact's."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from autopar.errors import AutoparError


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of folder, whose manifest is JSON with `format`, `version` and `files`.

    Attributes:
        noun: What errors call such a folder.
        remedy: What to do about a damaged one.
    """

    name: str
    version: int
    manifest: str
    noun: str
    remedy: str
    error: type[AutoparError]

    @property
    def header(self) -> dict[str, Any]:
        """What starts a manifest, for `read` to check."""
        return {"format": self.name, "version": self.version}

    def damaged(self, folder: Path, cause: str) -> AutoparError:
        return self.error(f"The {self.noun} {folder} is damaged: {cause}. {self.remedy}")

    def read(self, folder: Path, any_version: bool = False) -> dict[str, Any]:
        try:
            content = json.loads((folder / self.manifest).read_bytes())
        except (OSError, ValueError) as error:
            raise self.damaged(folder, f"its {self.manifest} cannot be read ({error})") from None
        if not isinstance(content, dict) or content.get("format") != self.name:
            raise self.damaged(
                folder, f'its {self.manifest} does not have the format "{self.name}"'
            )
        if not any_version and content.get("version") != self.version:
            raise self.error(
                f"{folder} has format version {content.get('version')!r}, but this release reads "
                f"version {self.version}. Upgrade autopar."
            )
        if not isinstance(content.get("files"), dict):
            raise self.damaged(folder, f"its {self.manifest} has no files")
        return content

    def require_file(self, folder: Path, name: str, size: int) -> None:
        if not (folder / name).is_file():
            raise self.damaged(folder, f"its file {name} is missing")
        if (found := (folder / name).stat().st_size) != size:
            cause = f"its file {name} has {found:,} bytes, but was saved with {size:,}"
            raise self.damaged(folder, cause)

    def users_entries(self, folder: Path) -> list[str]:
        """What lies in the folder, and is not in its manifest."""
        try:
            own = {Path(name).parts[:1] for name in self.read(folder, any_version=True)["files"]}
        except self.error:
            own = set()
        return [
            x.name for x in folder.iterdir() if (x.name,) not in own and x.name != self.manifest
        ]
