"""Where a model comes from. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Origin:
    model: Any  # a Hub name, a folder or a torch module
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def is_live(self) -> bool:
        return not isinstance(self.model, str | Path)

    @property
    def name(self) -> str | None:
        """For a live model, the name that it was loaded from, whatever has happened to it since."""
        name = getattr(self.model, "name_or_path", None) if self.is_live else self.model
        if not name:
            return None
        return str(Path(name).resolve()) if Path(name).is_dir() else str(name)
