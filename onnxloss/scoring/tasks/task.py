"""What a task is: all in which scoring and checking one kind of model differ from another."""

import dataclasses
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxloss.errors import OnnxLossError
from onnxloss.options.group import Group, given
from onnxloss.options.reading import ContentOptions
from onnxloss.options.scoring import ScoreOptions, WindowOptions
from onnxloss.scoring import arguments, tensors
from onnxloss.scoring.batching import Layout, PlannedBatch
from onnxloss.scoring.chat.conversations import Conversation
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.request import Request
from onnxloss.scoring.rows import prepared
from onnxloss.scoring.rows.prepared import ContextAndText, PreparedText
from onnxloss.scoring.rows.results import OF_LANGUAGE_MODELS, Results
from onnxloss.scoring.tensors import Tensors
from onnxloss.scoring.text.token_ids import TokenIds
from onnxloss.scoring.text.tokenizer import NoTokenizer, Tokenizer
from onnxloss.store.manifest import TOKENIZER_FILE, Manifest, ModelFacts

# What only some tasks take, besides flags.
CHAT = "A conversation (--chat)"
SOURCES = "A perplexity with --context-field"
GENERATION = "A task that generates text"
IFD = "The measure ifd"
PERPLEXITY = "`perplexity`"
LABELS = "--label-field"
WORDS = "A list of words"
FOR_LANGUAGE_MODELS = frozenset(
    {PERPLEXITY, "--per-word", "--per-token", "--rank", "--entropy", "--top-k", "--arrays", "--measure", "--turns"}
    | {"--choices", "--separator", "--rows", "--html", "--min-perplexity", "--max-perplexity", "--long"}
    | {"--max-ppl-increase", "--max-windows", "--save-base", "Model.logprobs", "Model.loglikelihood", "ray.Scorer"}
)
SHARED_PREFIXES = "shared prefixes"  # the name of a case

OpenTokenizer = Callable[[], Tokenizer]
TensorsAndRequests = tuple[Tensors, list[Request]]


@dataclass(frozen=True)
class Case:
    """Inputs on which a graph is compared with PyTorch."""

    name: str
    tensors: Tensors
    natural: bool = False  # real text, as against random ids


def _one_tokenizer(folder: Path, manifest: Manifest) -> Tokenizer:
    path = folder / TOKENIZER_FILE
    return (Tokenizer if path.exists() or TOKENIZER_FILE in manifest.files else NoTokenizer)(path, manifest.model)


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str  # as in --task, and in manifests
    takes: frozenset[str]  # the flags and jobs that not every task has. The others of those are refused by name.
    needs_contexts: bool = False  # each text is the target of a source, and the two differ in length

    # From text or tensors to batches.
    open_tokenizer: Callable[[Path, Manifest], Tokenizer] = _one_tokenizer  # that of the text which is scored
    read_texts: Callable[[Any, Any, ContentOptions], list[ContextAndText]] = arguments.with_contexts  # from Python
    refuse_bad_row: Callable[[Tokenizer, WindowOptions, ContextAndText], None] | None = None  # raises `BadRowError`
    prepare_texts: Callable[[Tokenizer, Sequence[ContextAndText], ScoreOptions], list[PreparedText]]
    results: Results = OF_LANGUAGE_MODELS
    protocol: Callable[[Method], protocols.Protocol] = lambda method: method.protocol
    request_type: type[Request] = Request  # of those that its protocol makes
    tensors_type: type[Tensors]
    read_tensors: Callable[[Mapping[str, Any], ModelFacts], Tensors]
    # For `Model.logprobs`, where a row may be longer than the model takes: a batch's tensors, and their requests.
    read_in_windows: (
        Callable[[Mapping[str, Any], Manifest, WindowOptions, OpenTokenizer], TensorsAndRequests] | None
    ) = None
    plan: Callable[[Sequence[Any], Layout], Iterator[PlannedBatch]]

    # Training.
    batch_keys: tuple[str, ...] = tensors.USED_KEYS  # any others of a batch are passed over
    as_training_rows: Callable[[PreparedText], list[dict[str, Any]]] | None = None  # where its rows have labels

    # Writing and checking its graph.
    model_onnx: str  # "module:function", from a core and its manifest. It is imported late, since it needs ONNX.
    recast: Callable[[Sequence[Case], ModelFacts], list[Case]]  # makes its own cases of a causal model's
    as_scored: Callable[[np.ndarray, ModelFacts], Tensors | None] = lambda ids, facts: None  # if not as in a case

    # Words.
    title: str
    about: str | None = None  # what an export says of it
    example: str = 'perplexity {folder} --text "Some text to score."'
    example_labels: str = ", labels=[[4, 5, 6]]"
    method: str = "{protocol}, window {window:,}, stride {stride:,}"  # may also name {masking}
    position_label: str = "position"
    figure_names: Mapping[str, str] = field(default_factory=dict)  # where the usual name would mislead
    caution: str | None = None  # said after a run of `score`

    def refuse(self, flags: Mapping[str, object], fix: str = "Leave it out") -> None:
        """Each of these that is set, and that this task does not take."""
        for flag, is_set in flags.items():
            if is_set and flag not in self.takes:
                raise OnnxLossError(f"{flag} does not apply to {self.title}. {fix}.")

    def refuse_given(self, options: Group, *names: str) -> None:
        """The same for some fields of a group, by their flags."""
        self.refuse({f"--{name.replace('_', '-')}": True for name in given(options, *names)})

    @property
    def predicts_text(self) -> bool:
        return PERPLEXITY in self.takes

    def is_not(self, wanted: str, subject: str) -> OnnxLossError:
        return OnnxLossError(f"{subject} is {self.title}, so its task is {self.name}, and cannot be {wanted}.")

    def figure_name(self, name: str) -> str:
        return self.figure_names.get(name, name)

    def build_model_onnx(self, core: Any, manifest: Manifest, for_gradients: bool = False) -> Any:
        return pkgutil.resolve_name(self.model_onnx)(core, manifest, for_gradients)

    def prepare(
        self, tokenizer: Tokenizer, items: Sequence[ContextAndText], options: ScoreOptions
    ) -> list[PreparedText]:
        has_chat = any(isinstance(text, Conversation) for _, text in items)
        self.refuse_for_score(options, has_chat, all(context is not None for context, _ in items))
        if not options.ids:
            tokenizer.ensure_reads_text()
        return self.prepare_texts(tokenizer, items, options)

    def prepare_choices(
        self, tokenizer: Tokenizer, choice_lists: Sequence[Sequence[ContextAndText]], options: ScoreOptions
    ) -> list[PreparedText]:
        """One list after another. The texts of a list compete, and share their context if they have one."""
        self.refuse({"--choices": True}, "Score each text as a row of its own")
        remaining = iter(self.prepare(tokenizer, [item for items in choice_lists for item in items], options))
        texts = []
        for items in choice_lists:
            choices, (context, first) = [next(remaining) for _ in items], items[0]
            if isinstance(first, Conversation) and first.prompt_length:
                choices = prepared.replies_cut_alike(tokenizer, choices, options)
            has_context = first.context is not None if isinstance(first, TokenIds) else context is not None
            texts += prepared.cut_alike(choices) if has_context else choices
        return texts

    def read_for_arrays(
        self, batch: Mapping[str, Any], manifest: Manifest, options: WindowOptions, tokenizer: OpenTokenizer
    ) -> TensorsAndRequests:
        self.refuse({"Model.logprobs": True}, "Use Model.score")
        if self.read_in_windows is not None:
            return self.read_in_windows(batch, manifest, options, tokenizer)
        if (options.window, options.stride) != (None, None):
            raise OnnxLossError(f"The rows of {self.title} are not cut into windows here. Leave out window and stride.")
        read = self.read_tensors(batch, manifest.model)
        return read, read.requests(manifest)

    def refuse_for_score(self, options: ScoreOptions, chat: bool, has_contexts: bool) -> None:
        self.refuse({CHAT: chat, "--bos": options.bos, "--word-boundary": options.word_boundary})
        self.refuse({IFD: "ifd" in options.measures})
        self.refuse_given(options, "per_word", "per_token", "rank", "entropy", "top_k", "arrays", "measure", "turns")
        self._refuse_windows(options, has_contexts)

    def fit(self, method: Method) -> Method:
        """With this task's own protocol. The user's default, `sliding`, stands for that one."""
        self.refuse({PERPLEXITY: True}, "For its loss and accuracy, use `score` with --label-field")
        self.refuse({CHAT: method.chat, "--bos": method.bos, "--no-bos": method.bos is False})
        self.refuse({"--wikitext": method.wikitext, "--protocol": method.protocol.name != protocols.SLIDING.name})
        self._refuse_windows(method, method.has_sources)
        self.refuse({SOURCES: method.has_sources}, "Use `score`, which sums each row's loss")
        return dataclasses.replace(method, protocol=self.protocol(method))

    def _refuse_windows(self, options: WindowOptions, has_contexts: bool) -> None:
        self.refuse({"--ids": options.ids}, "Give it text, or pass its ids and labels to Model.loss")
        self.refuse({"--masking": options.masking, "--stride": options.stride})
        if self.needs_contexts and not has_contexts:
            raise OnnxLossError(
                f"{self.title.capitalize()} scores a target given its source. Give rows that hold both, and name the "
                "source's field with --context-field. In Python, pass contexts=sources."
            )
