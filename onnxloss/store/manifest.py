"""onnxloss.json: what a folder holds, and what its graph was proved to do."""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxloss.errors import OnnxLossError, check_choice
from onnxloss.version import library_versions

FORMAT = 1
MANIFEST = "onnxloss.json"
MODEL = "model.onnx"
WEIGHTS = "model.onnx.data"
CORE = "onnxloss.graph"
TOKENIZER = "tokenizer.json"
CONFIG = "config.json"
PRECISIONS = ("fp32", "fp16", "int8")
OPSETS = range(18, 24)


@dataclass(frozen=True)
class ExportOptions:
    """The form of model.onnx."""

    precision: str = "fp32"
    opset: int = 18
    position_ids: bool = False
    logits: bool = False
    with_past: bool = False
    int32: bool = False
    single_file: bool = False
    for_training: bool = False

    def validate(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)
        if self.opset not in OPSETS:
            raise OnnxLossError(f"Opset {self.opset} is not supported. Choose {OPSETS[0]} to {OPSETS[-1]}.")
        if self.for_training and (self.precision != "fp32" or self.opset > 21):
            raise OnnxLossError("Training needs fp32, and an opset of 21 or lower. Leave out --precision and --opset.")


@dataclass(frozen=True)
class Source:
    name: str | None  # None for a model that only ever lived in memory
    model_type: str
    fingerprint: str | None = None
    revision: str | None = None
    attached: bool = False  # somebody else's ONNX file


@dataclass(frozen=True)
class ModelFacts:
    vocab_size: int
    context: int | None  # None where the architecture sets no limit
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    attention_window: int | None = None
    length_switch: int | None = None  # rotary scaling changes for rows longer than this
    embedded_ids: int | None = None  # where the model predicts more ids than it can be fed

    @property
    def input_size(self) -> int:
        return self.embedded_ids or self.vocab_size


@dataclass(frozen=True)
class Capabilities:
    fused: bool = False  # attention is a marked node
    packed: bool = False  # texts may share a row, and their prefixes
    positions: bool = False  # the core takes position ids
    whole_rows: bool = False  # a result depends on the row's length, so its last token is fed too
    one_row: bool = False  # a result depends on the rest of the batch

    @property
    def path(self) -> str:
        return "fused, packed" if self.packed else "fused" if self.fused else "plain"


@dataclass(frozen=True)
class Manifest:
    source: Source
    options: ExportOptions
    model: ModelFacts
    capabilities: Capabilities
    parity: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # why a faster path is not taken
    trainable: list[str] = field(default_factory=list)  # the parameters that the training files train
    drift: dict[str, Any] | None = None
    versions: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)


def write(folder: Path, manifest: Manifest) -> None:
    files = sorted({MANIFEST, *(entry.name for entry in folder.iterdir())})
    complete = dataclasses.replace(manifest, versions=library_versions(), files=files)
    document = {"format_version": FORMAT, **dataclasses.asdict(complete)}
    (folder / MANIFEST).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        document = json.loads(path.read_bytes())
        if (version := document["format_version"]) > FORMAT:
            raise OnnxLossError(
                f"{folder} has format version {version}, and this onnxloss reads up to {FORMAT}. Upgrade onnxloss."
            )
        manifest: Manifest = _build(Manifest, document)
    except FileNotFoundError:
        raise OnnxLossError(f"{folder} has no {MANIFEST}. Make one with `onnxloss export`.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error
    for name in manifest.files:
        if not isinstance(name, str) or name in ("", "..") or Path(name).name != name:
            raise damaged(path, f"it lists {name!r}, which is outside the folder")
    return manifest


def damaged(path: Path, reason: str) -> OnnxLossError:
    return OnnxLossError(f"{path} is damaged ({reason}). Copy it again, or export again.")


def _build(kind: Any, document: Any) -> Any:
    """Make a dataclass from JSON, checking types. Unknown keys are later additions, and are passed over."""
    values = {}
    for name, hint in typing.get_type_hints(kind).items():
        if name not in document:
            continue
        value = document[name]
        options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
        if dataclasses.is_dataclass(hint):
            value = _build(hint, value)
        elif not isinstance(value, tuple(typing.get_origin(option) or option for option in options)):
            raise TypeError(f"{name} is {value!r}")
        values[name] = value
    return kind(**values)
