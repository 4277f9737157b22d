"""A GGUF file's settings, with an account of which have been read. One that has not may change the result."""

from typing import Any

from onnxloss.exporters.load.gguf.file import GgufFile
from onnxloss.notices import refuse_unless_allowed

_REQUIRED = object()
_NOT_SETTINGS = ("general", "tokenizer", "split", "quantize", "imatrix", "training")


class Settings:
    """Keys go without the architecture's name in front."""

    def __init__(self, file: GgufFile) -> None:
        self.file, self.architecture = file, file.metadata.get("general.architecture")
        self._read: set[str] = set()

    def as_stored(self, key: str, default: Any = _REQUIRED) -> Any:
        name = f"{self.architecture}.{key}"
        self._read.add(name)
        value = self.file.metadata.get(name, default)
        if value is _REQUIRED:
            raise self.file.cannot_read(f"its metadata lack {name}")
        return value

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        """A list with the same value for each layer counts as that value."""
        value = self.as_stored(key, default)
        if isinstance(value, list) and len(set(value)) != 1:
            raise self.file.cannot_read(f"its {self.architecture}.{key} differs from layer to layer")
        return value[0] if isinstance(value, list) else value

    def expect(self, key: str, expected: Any) -> None:
        """For a key that can be followed only where it changes nothing."""
        if (value := self.get(key, expected)) != expected:
            raise self.file.cannot_read(
                f"its {self.architecture}.{key} is {value}, and only {expected} can be followed"
            )

    def refuse_unread(self) -> None:
        """Those who publish files add notes of their own, under other names. A note is text, and a setting is not."""
        unread = [
            name
            for name, value in self.file.metadata.items()
            if name not in self._read and (family := name.partition(".")[0]) not in _NOT_SETTINGS
            if family == self.architecture or not isinstance(value, str)
        ]
        if unread:
            cause = (
                f"{self.file.title} has settings that are not followed, and may change its loss: {', '.join(unread)}."
            )
            refuse_unless_allowed("unknown-metadata", cause, "Give the model that it was made from.")
