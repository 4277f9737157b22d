"""A loaded model, as users hold it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.options.group import method_keywords_of
from onnxloss.options.models import RunOptions
from onnxloss.options.reading import LabelKind
from onnxloss.options.scoring import PerplexityOptions, ScoreOptions, WindowOptions
from onnxloss.progress import bar
from onnxloss.runtime.runner import Runner, another_model
from onnxloss.scoring import arguments, logprobs, tensors
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.logprobs import LogProbs
from onnxloss.scoring.perplexity.measure import Perplexity, measure_perplexity
from onnxloss.scoring.perplexity.totals import warn_if_guessing
from onnxloss.scoring.perplexity.windowed_corpus import Method
from onnxloss.scoring.request import count_targets
from onnxloss.scoring.rows import scores
from onnxloss.scoring.rows.answered import AnsweredText
from onnxloss.scoring.rows.answers import answer, count_predictions
from onnxloss.scoring.rows.prepared import PreparedText
from onnxloss.scoring.rows.scores import Choices, LogLikelihood
from onnxloss.scoring.tasks.task import LABELS
from onnxloss.scoring.text.row_notices import RowCounts
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import read_manifest
from onnxloss.version import VERSION

Prove = Callable[[Engine], Engine]  # from a device's engine to one that has proved itself; see checks/devices


@dataclass(frozen=True, kw_only=True)
class _Call:
    contexts: Iterable[Any] | None = None
    progress: bool = False


@dataclass(frozen=True)
class _PerplexityCall(_Call, PerplexityOptions):
    text: Any


@dataclass(frozen=True)
class _ScoreCall(_Call, LabelKind, ScoreOptions):
    texts: Any
    _: KW_ONLY
    labels: Iterable[Any] | None = None


class Model:
    """An exported folder, ready to score. Get one from `onnxloss.load`.

    It is safe to share between threads, and to fork, pickle and copy. Each process opens the folder for itself.
    """

    def __init__(self, folder: Path, options: RunOptions, prove: Prove) -> None:
        """On a device, call `open` before anything is scored."""
        self.folder = folder.resolve()
        self.manifest = read_manifest(folder)
        self.engine = Engine(Runner(self.folder, self.manifest, options))
        self.allowed = notices.allowed()  # the words that it was loaded with hold for each of its calls
        self.notices = list(self.manifest.notices)  # each of its results has these too
        self.prove = prove
        self._needs_proof = self.engine.runner.backend.is_device

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the folder's path and the run options. Unpickling opens the folder again.

        `datasets` names its cache by a hash of the pickle, so the files' times and our version are in it too. They
        are not checked when it is read, since another machine's copy of the folder has other times.
        """
        runner = self.engine.runner
        for_hashing = (runner.loaded_stamp, VERSION)
        return _reopen, (
            str(self.folder),
            runner.options,
            runner.identity,
            sorted(self.allowed),
            self.prove,
            for_hashing,
        )

    def __repr__(self) -> str:
        return f"<onnxloss.Model {self.folder} ({self.manifest.precision}, {self.path})>"

    @property
    def path(self) -> str:
        """Which path the runner takes: "fused, packed", "fused" or "plain"."""
        return self.manifest.capabilities.path

    @property
    def kernels(self) -> str | None:
        """The instruction set of our own kernels, such as "avx2". None where it has only ONNX Runtime's."""
        return self.engine.runner.kernels

    @property
    def task(self) -> str:
        """One of "causal", "masked", "seq2seq", "classification" and "token-classification"."""
        return self.manifest.model.task

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        self.engine.runner.ensure_same_model()
        return self.engine.task.open_tokenizer(self.folder, self.manifest)

    @method_keywords_of(_PerplexityCall)
    def perplexity(self, call: _PerplexityCall) -> Perplexity:
        """One figure for a text, or for several. With `chat` they are conversations, and with `contexts` targets."""
        method = self.engine.task.fit(Method.of(call, has_sources=call.contexts is not None))
        with self.gathering():
            documents = arguments.as_corpus(call.text, call.contexts, call)
            return measure_perplexity(self.engine, self.tokenizer, documents, method, call.progress)

    @method_keywords_of(_ScoreCall)
    def score(self, call: _ScoreCall) -> list[Any]:
        """A `Score` for each text, or with `chat` for each conversation, or with `ids` for each row of ids.

        With `contexts`, each text is scored as the continuation of its own, as the reply to it, or as its target.
        A classifier gives a `Classified`, with a loss if there are `labels`. Its contexts are the first texts of pairs.
        """
        call.refuse_turns_of_text(has_contexts=call.contexts is not None)
        call.check_measures(has_contexts=call.contexts is not None)
        task = self.engine.task
        task.refuse({LABELS: call.labels is not None or call.label_kind is not None}, "Leave out the labels")
        task.refuse_for_score(call, call.chat, has_contexts=True)
        with self.gathering():
            items = task.read_texts(call.texts, call.contexts, call)
            if call.labels is not None:
                items = arguments.with_labels(items, call.labels, call.label_kind)
            answered, of_the_call = self._answer(task.prepare(self.tokenizer, items, call), call, call.progress)
        return [task.results.result(self.tokenizer, text, call, of_the_call) for text in answered]

    def choose(
        self,
        choices: Iterable[Iterable[Any]],
        *,
        contexts: Iterable[Any] | None = None,
        bos: bool = False,
        window: int | None = None,
        chat: bool = False,
        ids: bool = False,
        turns: str | None = None,
        masking: str | None = None,
        progress: bool = False,
    ) -> list[Choices]:
        """A result for each list of texts that compete. The texts of one list share one of `contexts`."""
        options = ScoreOptions(bos=bos, window=window, chat=chat, ids=ids, turns=turns, masking=masking)
        options.refuse_turns_of_text(has_contexts=contexts is not None)
        with self.gathering():
            choice_lists = arguments.as_choice_lists(choices, contexts, options)
            prepared = self.engine.task.prepare_choices(self.tokenizer, choice_lists, options)
            answered, of_the_call = self._answer(prepared, options, progress)
        remaining = iter(answered)
        return [scores.to_choices([next(remaining) for _ in items], self.task, of_the_call) for items in choice_lists]

    def loglikelihood(
        self,
        pairs: Iterable[tuple[str, str]],
        *,
        window: int | None = None,
        masking: str | None = None,
        progress: bool = False,
    ) -> list[LogLikelihood]:
        """A result for each (context, continuation). scoring/text/continuations.py says where the two are split."""
        self.engine.task.refuse({"Model.loglikelihood": True}, "Use Model.score")
        options = ScoreOptions(window=window, masking=masking)
        with self.gathering():
            prepared = self.engine.task.prepare(self.tokenizer, arguments.as_pairs(pairs), options)
            answered, of_the_call = self._answer(prepared, options, progress)
        for index, continuation in enumerate(answered):
            if continuation.text and not continuation.is_target.any():  # its probability would be 1
                raise OnnxLossError(
                    f"The tokenizer gives no token to score for the continuation at index {index}, "
                    f"{continuation.text!r:.60}. Leave that pair out, or use `.score`, which gives None for it."
                )
        return [scores.to_loglikelihood(text.values, self.task, [*text.notices, *of_the_call]) for text in answered]

    def loss(self, input_ids: Any = None, **batch: Any) -> tensors.Loss:
        """The loss of `input_ids`, `attention_mask` and `labels`, as model.onnx defines it.

        The first argument may also be the whole batch, as a mapping.
        """
        with self.gathering():
            read = self.engine.task.read_tensors(_whole_batch(input_ids, batch), self.manifest.model)
            return self.engine.loss(read)

    def logprobs(
        self,
        input_ids: Any = None,
        *,
        top_k: int | None = None,
        candidates: Any = None,
        temperature: float = 1.0,
        window: int | None = None,
        stride: int | None = None,
        progress: bool = False,
        **batch: Any,
    ) -> LogProbs:
        """The prediction of each label, as arrays. The batch is that of `loss`.

        `candidates` is a list of ids, or one list for each position. The logits are divided by `temperature`.
        A causal model's row that is longer than `window`, by default the context length, is cut into windows.
        """
        with self.gathering():
            options = WindowOptions(window=window, stride=stride)
            read, requests = self.engine.task.read_for_arrays(
                _whole_batch(input_ids, batch), self.manifest, options, lambda: self.tokenizer
            )
            with bar("Scoring tokens", count_targets(requests), progress) as advance:
                return logprobs.compute(self.engine, read, requests, top_k, candidates, temperature, advance)

    def open(self) -> "Model":
        """Load the weights now, rather than at the first call."""
        if self._needs_proof:
            with notices.gathering(self.allowed), notices.apart() as told:
                self.engine = self.prove(self.engine)
            self.notices += notices.about_figures(told)
            self._needs_proof = False
        self.engine.runner.open()
        return self

    def through(self, engine: Engine) -> "Model":
        """This very model, with its tokenizer and its notices, whose requests go to `engine`."""
        view = object.__new__(Model)  # `copy` would open the folder again
        vars(view).update(vars(self), tokenizer=self.tokenizer, engine=engine)
        return view

    @contextlib.contextmanager
    def in_memory(self) -> Iterator[Engine]:
        """Afterwards the weights leave memory again, unless they were there before."""
        was_open = self.engine.runner.is_open
        try:
            yield self.open().engine
        finally:
            if not was_open:
                self.engine.runner.close()

    @contextlib.contextmanager
    def gathering(self, allow: notices.Words = None) -> Iterator[None]:
        """A job on this model has the model's notices, and allows what the model was loaded with."""
        with notices.gathering(self.allowed | notices.as_words(allow)):
            notices.add(self.notices)
            yield

    def _answer(
        self, prepared: Sequence[PreparedText], options: ScoreOptions, shows_bar: bool
    ) -> tuple[list[AnsweredText], list[Notice]]:
        """The answers, and the notices that hold for all of them. Those of single texts are warned of in sum."""
        with bar("Scoring tokens", count_predictions(prepared), shows_bar) as advance:
            answered = answer(self.engine, self.tokenizer, prepared, options, advance)
        nll = sum(float(text.values["loss"].sum()) for text in answered)
        if self.engine.task.predicts_text:
            warn_if_guessing(nll, sum(text.target_count for text in prepared), self.manifest.model.vocab_size)
        of_the_call, counts = notices.so_far(), RowCounts()
        for text in answered:
            counts.add(text.notices)
        counts.tell("text")
        return answered, of_the_call


def _whole_batch(first: Any, keywords: dict[str, Any]) -> dict[str, Any]:
    return (dict(first) if isinstance(first, Mapping) else {"input_ids": first}) | keywords


def _reopen(
    folder: str, options: RunOptions, identity: str, allowed: list[str], prove: Prove, _for_hashing: object
) -> Model:
    with notices.gathering(allowed):
        model = Model(Path(folder), options, prove)
    if model.engine.runner.identity != identity:
        raise another_model(model.folder)
    return model.open() if model.engine.runner.backend.is_device else model
