"""onnxloss.json: what a folder holds, and what its graph was proved to do.

The field names of these dataclasses are the keys of the stored file, so they cannot change.
"""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.options.exporting import ExportOptions
from onnxloss.version import library_versions

CAUSAL = "causal"  # the task of a folder or a file that names none
QUANTISED = "quantised"  # the precision of a folder that keeps the codes of a quantised source
FORMAT_VERSION = 2
MANIFEST_FILE = "onnxloss.json"
MODEL_FILE = "model.onnx"
WEIGHTS_FILE = "model.onnx.data"
CORE_FILE = "onnxloss.graph"
ANSWERS_FILE = "onnxloss.answers"  # PyTorch's, for a device to prove itself on
TOKENIZER_FILE = "tokenizer.json"
TARGET_TOKENIZER_FILE = "target_tokenizer.json"  # where a target is tokenised otherwise than a source
SENTENCEPIECE_FILES = {TOKENIZER_FILE: "source.spm", TARGET_TOKENIZER_FILE: "target.spm"}
SEQ2SEQ_TOKENIZER_FILES = (TARGET_TOKENIZER_FILE, *SENTENCEPIECE_FILES.values())
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"


@dataclass(frozen=True)
class Source:
    """What the folder was made from."""

    name: str | None  # a Hub name or a path; None for a model that only ever lived in memory
    model_type: str
    fingerprint: str | None = None  # a digest of the PyTorch weights
    revision: str | None = None
    attached: bool = False  # the source is somebody else's ONNX file
    live: bool = False  # it was a model in memory, which need not equal the checkpoint that `name` stands for
    state: str | None = None  # a digest of the PyTorch buffers, or of the sizes and times of `files`
    files: list[str] = field(default_factory=list)  # an ONNX model's own, and those of its weights
    subfolder: str | None = None
    base: str | None = None  # where `name` is an adapter, the model that it was merged into
    base_revision: str | None = None


@dataclass(frozen=True)
class ModelFacts:
    """The sizes and limits that scoring needs to know."""

    vocab_size: int  # the number of logits at each position, which for a classifier is that of its classes
    context: int | None  # read it as `context_length`
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    attention_window: int | None = None  # of sliding or chunked attention
    length_switch: int | None = None  # rotary scaling changes for rows longer than this
    embedded_ids: int | None = None  # read it as `input_vocab_size`
    why_no_tokenizer: str | None = None  # with the fix, where the source's own could not be stored
    key_budget: int | None = None  # past this many tokens, a sparse indexer drops keys
    task: str = CAUSAL
    # Of a masked model. A classifier may have token types too.
    mask_token_id: int | None = None
    token_types: int = 0  # how many it has; 0 if it takes no token_type_ids
    # Of an encoder-decoder model. Its decoder reads the start id, and then the labels, with the pad id for -100.
    decoder_start_id: int | None = None  # None for mBART's rule: the target's last token
    pad_token_id: int = 0
    source_language: str | None = None  # where its tokenizer marks texts with one
    target_language: str | None = None
    # Of a classifier.
    labels: tuple[str, ...] = ()  # the names of its classes
    problem_type: str | None = None  # as transformers names it
    is_causal: bool = False  # its body is, so it is run as a causal model's, and a row's class is its last token's
    skipped_id: int | None = None  # but for any of this padding id at its end
    marks_token_types: bool = False  # its tokenizer does, for the two texts of a pair

    @property
    def context_length(self) -> int | None:
        """The most tokens that the model takes at once. None where the architecture sets no limit."""
        return self.context

    @property
    def input_vocab_size(self) -> int:
        """How many ids can be fed. A classifier has no logit for each, and a few models predict more."""
        return self.embedded_ids or self.vocab_size


@dataclass(frozen=True)
class Capabilities:
    """What the runner may do with the core, and what it must not."""

    fused: bool = False  # attention is a marked node, so the runner can choose its kernel
    packed: bool = False  # several texts may share a row of a batch, and their common prefixes
    positions: bool = False  # the core takes position ids
    # A result depends on the row's length. So tokens after the last scored one are fed too, and no source is padded.
    whole_rows: bool = False
    one_row: bool = False  # a result depends on the rest of the batch, so each row runs alone

    @property
    def path(self) -> str:
        """The name that results give to this set of capabilities."""
        if self.packed:
            return "fused, packed"
        return "fused" if self.fused else "plain"


@dataclass(frozen=True)
class Manifest:
    source: Source
    options: ExportOptions
    model: ModelFacts
    capabilities: Capabilities
    parity: dict[str, Any] = field(default_factory=dict)  # the outcome of the self-check
    notes: list[str] = field(default_factory=list)  # why a faster path is not taken
    notices: list[Notice] = field(default_factory=list)  # on every result of this model
    trainable: list[str] = field(default_factory=list)  # the parameters that the training files train
    drift: dict[str, Any] | None = None  # how far fp16 or int8 moved the losses
    parameter_count: int | None = None  # of the source, each tied weight once; None for an attached or an older folder
    source_format: str | None = None  # how the source stores its weights, such as "bf16" or "GGUF Q4_K_M"
    source_bytes: int | None = None  # and their size there
    versions: dict[str, Any] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)  # those that we wrote, and so may replace

    @property
    def precision(self) -> str:
        """As results name it."""
        return str(self.source_format) if self.options.precision == QUANTISED else self.options.precision


def format_version(task: str) -> int:
    """A release that knows only version 1 would take any model for a causal one."""
    return 1 if task == CAUSAL else 2


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Write it last: it lists the folder's files, and marks the folder as whole."""
    files = sorted({MANIFEST_FILE, *(entry.name for entry in folder.iterdir())})
    complete = dataclasses.replace(manifest, versions=library_versions(), files=files)
    document = {"format_version": format_version(manifest.model.task), **dataclasses.asdict(complete)}
    (folder / MANIFEST_FILE).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read_manifest(folder: Path) -> Manifest:
    """Keys that are not known are a later release's additions, and are passed over."""
    path = folder / MANIFEST_FILE
    try:
        document = json.loads(path.read_bytes())
        version = document["format_version"]
        if version > FORMAT_VERSION:
            raise OnnxLossError(
                f"{folder} has format version {version}, and this onnxloss reads up to {FORMAT_VERSION}. "
                "Upgrade onnxloss."
            )
        manifest = msgspec.convert(_with_notices(document), Manifest)
    except FileNotFoundError:
        raise OnnxLossError(f"{folder} has no {MANIFEST_FILE}. Make one with `onnxloss export`.") from None
    except msgspec.ValidationError as error:
        raise damaged(path, _with_the_value(error, document)) from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error
    for name in manifest.files:
        if name in ("", "..") or Path(name).name != name:
            raise damaged(path, f"it lists {name!r}, which is outside the folder")
    return manifest


def _with_notices(document: dict[str, Any]) -> dict[str, Any]:
    """An older manifest has `warnings`: the messages from loading its source, with no kinds."""
    earlier = [{"kind": "export-warning", "message": message} for message in document.get("warnings", [])]
    return {"notices": earlier} | document


def damaged(path: Path, reason: str) -> OnnxLossError:
    return OnnxLossError(f"{path} is damaged ({reason}). Copy it again, or export again.")


def _with_the_value(error: msgspec.ValidationError, document: Any) -> str:
    """msgspec says "Expected `int`, got `str` - at `$.model.context`". Say what stands there, too."""
    located = re.fullmatch(r"(Expected .*) - at `\$\.([\w.]+)`", str(error))
    if located is None:
        return str(error)
    complaint, keys = located.groups()
    value = document
    for key in keys.split("."):
        value = value[key]
    return f"{keys} is {value!r}. {complaint}"
