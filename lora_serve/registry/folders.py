"""What lies under --adapter-dir."""

import os
from pathlib import Path

from lora_serve.adapters.sources import confine, fingerprint
from lora_serve.errors import ConfigError, ForbiddenError
from lora_serve.identity import AdapterName


class AdapterFolders:
    def __init__(self, adapter_dir: str | None) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(adapter_dir))) if adapter_dir else None
        if self.root and not self.root.is_dir():
            raise ConfigError(f"adapter_dir {adapter_dir!r} is not a folder")

    def names(self) -> set[AdapterName]:
        """Looks inside none of them, so that it stays quick however many there are."""
        if self.root is None:
            return set()
        with os.scandir(self.root) as entries:
            names = (entry.name for entry in entries if entry.is_dir())
            return {AdapterName(name) for name in names if name.isprintable() and not name.startswith(".")}

    def name_of(self, path: str) -> AdapterName | None:
        """The name of the folder that a request gave by its name or its path, if there is one."""
        if self.root is None or not path.isprintable():
            return None
        if "/" not in path:
            return AdapterName(path) if path[:1] not in "." and os.path.isdir(self.root / path) else None
        try:
            folder = confine(path, self.root)
        except ForbiddenError:
            return None
        holds_adapter = folder != self.root and fingerprint(folder)
        return AdapterName(str(folder.relative_to(self.root))) if holds_adapter else None

    def path(self, name: str) -> Path:
        return confine(name, self.root)

    def fingerprint(self, name: AdapterName) -> str | None:
        """None if the folder is gone."""
        if self.root and ((stamps := fingerprint(self.root / name)) or os.path.isdir(self.root / name)):
            return repr(stamps)
        return None
