"""A loaded model, as users hold it."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxloss import notices
from onnxloss.errors import OnnxLossError
from onnxloss.notices import Notice
from onnxloss.progress import bar
from onnxloss.runtime.providers import RunOptions
from onnxloss.runtime.runner import Runner, another_model
from onnxloss.scoring import arguments, tasks, tensors
from onnxloss.scoring.chat.conversations import chosen_turns, turns_to_score
from onnxloss.scoring.engine import Engine
from onnxloss.scoring.perplexity import protocols
from onnxloss.scoring.perplexity.measure import Perplexity, measure_perplexity
from onnxloss.scoring.perplexity.totals import warn_if_guessing
from onnxloss.scoring.perplexity.windowed_corpus import PerplexityOptions
from onnxloss.scoring.rows import scores
from onnxloss.scoring.rows.scores import Choices, LogLikelihood, Score
from onnxloss.scoring.rows.texts import AnsweredText, PreparedText, ScoreOptions, answer, count_predictions
from onnxloss.scoring.text.row_notices import RowCounts
from onnxloss.scoring.text.tokenizer import Tokenizer
from onnxloss.store.manifest import read_manifest
from onnxloss.version import VERSION


class Model:
    """An exported folder, ready to score. Get one from `onnxloss.load`.

    It is safe to share between threads, and to fork, pickle and copy. Each process opens the folder for itself.
    """

    def __init__(self, folder: Path, options: RunOptions) -> None:
        self.folder = folder.resolve()
        self.manifest = read_manifest(folder)
        self.engine = Engine(Runner(self.folder, self.manifest, options))
        self.allowed = notices.allowed()  # the words that it was loaded with hold for each of its calls
        self.notices = list(self.manifest.notices)  # each of its results has these too

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the folder's path and the run options. Unpickling opens the folder again.

        `datasets` names its cache by a hash of the pickle, so the files' times and our version are in it too. They
        are not checked when it is read, since another machine's copy of the folder has other times.
        """
        runner = self.engine.runner
        for_hashing = (runner.loaded_stamp, VERSION)
        return _reopen, (str(self.folder), runner.options, runner.identity, sorted(self.allowed), for_hashing)

    def __repr__(self) -> str:
        return f"<onnxloss.Model {self.folder} ({self.manifest.options.precision}, {self.path})>"

    @property
    def path(self) -> str:
        """Which path the runner takes: "fused, packed", "fused" or "plain"."""
        return self.manifest.capabilities.path

    @property
    def task(self) -> str:
        """One of "causal", "masked" and "seq2seq"."""
        return self.manifest.model.task

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        self.engine.runner.ensure_same_model()
        return tasks.open_tokenizer(self.folder, self.manifest)

    def perplexity(
        self,
        text: Any,
        *,
        protocol: str = "sliding",
        window: int | None = None,
        stride: int | None = None,
        bos: bool | None = None,
        max_windows: int | None = None,
        wikitext: bool = False,
        chat: bool = False,
        turns: str | None = None,
        contexts: Iterable[str] | None = None,
        masking: str | None = None,
        progress: bool = False,
    ) -> Perplexity:
        """One figure for a text, or for several. With `chat` they are conversations, and with `contexts` targets."""
        method = protocols.by_name(protocol, chosen_turns(chat, turns))
        options = PerplexityOptions(method, window, stride, bos, max_windows, wikitext, masking, contexts is not None)
        options = tasks.fit(options, self.task)
        with self.gathering():
            documents = arguments.as_corpus(text, contexts, chat)
            return measure_perplexity(self.engine, self.tokenizer, documents, options, progress)

    def score(
        self,
        texts: Any,
        *,
        contexts: Iterable[Any] | None = None,
        bos: bool = False,
        window: int | None = None,
        stride: int | None = None,
        per_token: bool = False,
        per_word: bool = False,
        rank: bool = False,
        entropy: bool = False,
        top_k: int | None = None,
        word_boundary: bool = False,
        chat: bool = False,
        turns: str | None = None,
        masking: str | None = None,
        progress: bool = False,
    ) -> list[Score]:
        """A result for each text, or with `chat` for each conversation.

        With `contexts`, each text is scored as the continuation of its own, as the reply to it, or as its target.
        """
        turns = turns_to_score(chat, turns, has_context=contexts is not None)
        options = ScoreOptions(
            bos, window, stride, per_token, per_word, rank, entropy, top_k, word_boundary, turns, masking
        )
        with self.gathering():
            prepared = tasks.prepare(self.tokenizer, arguments.with_contexts(texts, contexts, chat), options)
            answered, of_the_call = self._answer(prepared, options, progress)
        return [scores.to_score(self.tokenizer, text, options, of_the_call) for text in answered]

    def choose(
        self,
        choices: Iterable[Iterable[Any]],
        *,
        contexts: Iterable[Any] | None = None,
        bos: bool = False,
        window: int | None = None,
        chat: bool = False,
        turns: str | None = None,
        masking: str | None = None,
        progress: bool = False,
    ) -> list[Choices]:
        """A result for each list of texts that compete. The texts of one list share one of `contexts`."""
        options = ScoreOptions(
            bos, window, turns=turns_to_score(chat, turns, has_context=contexts is not None), masking=masking
        )
        with self.gathering():
            choice_lists = arguments.as_choice_lists(choices, contexts, chat)
            prepared = tasks.prepare_choices(self.tokenizer, choice_lists, options)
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
        options = ScoreOptions(window=window, masking=masking)
        with self.gathering():
            prepared = tasks.prepare(self.tokenizer, arguments.as_pairs(pairs), options)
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
        given = dict(input_ids) if isinstance(input_ids, Mapping) else {"input_ids": input_ids}
        with self.gathering():
            read = tasks.BY_TASK[self.task].read_tensors(given | batch, self.manifest.model)
            return tensors.loss(self.engine, read)

    def open(self) -> "Model":
        """Load the weights now, rather than at the first call."""
        self.engine.runner.open()
        return self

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
        warn_if_guessing(nll, sum(text.target_count for text in prepared), self.manifest.model.vocab_size)
        of_the_call, counts = notices.so_far(), RowCounts()
        for text in answered:
            counts.add(text.notices)
        counts.tell("text")
        return answered, of_the_call


def _reopen(folder: str, options: RunOptions, identity: str, allowed: list[str], _for_hashing: object) -> Model:
    with notices.gathering(allowed):
        model = Model(Path(folder), options)
    if model.engine.runner.identity != identity:
        raise another_model(model.folder)
    return model
