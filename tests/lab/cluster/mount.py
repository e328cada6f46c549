"""A folder that is laid out and updated as the kubelet does it for a ConfigMap or a Secret."""

from __future__ import annotations

import itertools
from pathlib import Path


class Mount:
    """Each file is reached through the link `..data`, and an update swaps that one link."""

    def __init__(self, folder: Path, **files: str) -> None:
        self.folder, self._versions = folder, itertools.count()
        self._files: dict[str, str] = {}
        folder.mkdir(parents=True)
        self.update(**files)
        for name in {Path(path).parts[0] for path in files}:
            (folder / name).symlink_to(f"..data/{name}")

    def update(self, **files: str) -> None:
        self._files |= files
        version = self.folder / f"..{next(self._versions)}"
        for name, text in self._files.items():
            (version / name).parent.mkdir(parents=True, exist_ok=True)
            (version / name).write_text(text)
        (self.folder / "..new").symlink_to(version.name)
        (self.folder / "..new").replace(self.folder / "..data")
