"""Each job's options: the groups that it takes, and its own. A field declared again without a `Flag` has none."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from onnxloss.errors import OnnxLossError, check_choice, check_count
from onnxloss.options.exporting import ExportOptions
from onnxloss.options.group import Flag, Job, at_commas
from onnxloss.options.models import (
    PROVIDERS_HELP,
    AdapterBase,
    Hardware,
    LoadOptions,
    RunOptions,
    SourceOptions,
    TokenizerOptions,
    finding,
    running,
)
from onnxloss.options.reading import FileOptions, LabelOptions, RowOptions, SourceField
from onnxloss.options.scoring import (
    MEASURES,
    FilterOptions,
    Limits,
    PerplexityOptions,
    ProtocolOptions,
    ScoreOptions,
    detail,
)
from onnxloss.options.serving import ServerOptions
from onnxloss.options.training import TrainableOptions, TrainSettings

MARKDOWN_HELP = "Append the report to this file, such as a CI job's summary, as Markdown."
_Page = Annotated[
    str | Path | None, Flag("Also write a web page with charts, and the text shaded by surprisal.", typed=Path)
]


@dataclass(frozen=True, kw_only=True)
class ExportJob(Job, SourceOptions, Hardware, TrainableOptions, ExportOptions):
    context: Annotated[
        int | None, Flag("The most tokens that the model takes at once. Default: what its config says.")
    ] = None
    src_lang: Annotated[
        str | None, Flag("For mBART, M2M100 and NLLB, the sources' language, as their tokenizer names it.")
    ] = None
    tgt_lang: Annotated[str | None, Flag("For those models, the targets' language.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_what_cannot_be_exported()
        check_count("context", self.context, least=2)
        if self.trainable and not self.for_training:
            raise OnnxLossError("--trainable needs --for-training.")


@dataclass(frozen=True, kw_only=True)
class AttachJob(Job, TokenizerOptions, Hardware):
    pass


@dataclass(frozen=True, kw_only=True)
class PerplexityJob(Job, LoadOptions, SourceField, FileOptions, PerplexityOptions):
    per_token: Annotated[bool, Flag("Also show each token's loss.")] = False
    html: _Page = None


@dataclass(frozen=True, kw_only=True)
class ScoreJob(Job, LoadOptions, FilterOptions, RowOptions, ScoreOptions):
    rows: Annotated[str | None, detail("Write one flat row for each word, or for each token.", "word|token")] = None
    overwrite: Annotated[bool, Flag("Start again, and replace the output.")] = False
    html: _Page = None
    ray: Annotated[
        str | None, Flag("Score on the Ray cluster at this address. `local` starts one on this machine.")
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_turns_of_text(has_contexts=self.context_field is not None)
        if self.rows is not None:
            check_choice("rows", self.rows, ("word", "token"))
        if self.rows and (self.per_token if self.rows == "word" else self.lists_words):
            raise OnnxLossError("--rows lists either words or tokens. Leave out the flags for the other, or run twice.")
        if self.rows and self.arrays:
            raise OnnxLossError("--arrays keeps one row for each text. Leave out --rows.")
        if self.rows and self.measure:
            raise OnnxLossError("A measure is a figure of a whole row. Leave out --rows, or leave out --measure.")
        if self.choices and (self.arrays or self.measure):
            raise OnnxLossError(
                "--choices gives one sum for each choice. For arrays or measures, score one at a time with --field."
            )
        self.scoring.check_measures(has_contexts=self.context_field is not None)
        if self.chat:
            self.scoring.refuse_for_chat()
        if self.choices and (self.rows or self.lists_tokens or self.lists_words or self.is_filtering or self.html):
            raise OnnxLossError(
                "--choices gives one sum for each choice, and no tokens, words, page or perplexity to filter by. "
                "For those, score one choice at a time with --field."
            )
        if self.context_field is not None and self.stride is not None:
            raise OnnxLossError(
                "A continuation keeps as much context as fits, so it has no stride. Leave out --stride."
            )
        if self.ray is not None and ":" in self.run.provider:
            raise OnnxLossError("Ray gives each worker its own GPU. Pass --provider cuda, with no number.")

    @property
    def scoring(self) -> ScoreOptions:
        """--rows asks for its own list, and --keep-by for its measure."""
        lists = {"per_word": self.rows == "word", "per_token": self.rows == "token"} if self.rows else {}
        measures = [name for name in MEASURES if name in (*self.measures, self.ranked_field)]
        return self.part(ScoreOptions, **lists, measure=measures or None)


@dataclass(frozen=True, kw_only=True)
class CheckJob(Job, SourceOptions, RunOptions):
    """`revision`, `subfolder` and `base` go with the reference where that is given, and else with the model."""

    provider: Annotated[
        str | Sequence[str],
        running(f"{PROVIDERS_HELP} Repeat it to check several. Default: cpu.", typed=list[str], parse=at_commas),
    ] = "cpu"  # type: ignore[assignment]
    reference_file: Annotated[
        str | Path | None,
        Flag("Compare with the answers in this file, from --save-reference. Needs no torch.", typed=Path),
    ] = None
    save_reference: Annotated[
        str | Path | None, Flag("Save PyTorch's answers in this file, to check against later.", typed=Path)
    ] = None
    max_length: Annotated[
        int | None, Flag("Tokens in the longest case. Default: the model's context length, up to 2,048.")
    ] = None
    tolerance: Annotated[
        float | None,
        Flag(
            "The error to allow, in nats: in any token's loss, or in their mean for a quantised model. "
            "Default: set by the precision."
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_length", self.max_length, least=2)
        if self.tolerance is not None and not 0 < self.tolerance < float("inf"):
            raise OnnxLossError(f"The tolerance must be a positive number, not {self.tolerance}.")


@dataclass(frozen=True, kw_only=True)
class CompareJob(Job, LoadOptions, LabelOptions, SourceField, ProtocolOptions, Limits):
    also: Annotated[
        Any,
        Flag(
            "One more model to compare with BASE, in the same table. Repeat it for several.", "MODEL", typed=list[str]
        ),
    ] = None
    protocol: Annotated[
        str, Flag("Whose definition of perplexity to follow: sliding, gptq, llama.cpp, lm-eval or run-clm.")
    ] = "sliding"
    html: Annotated[
        str | Path | None,
        Flag("Also write a web page with the verdict, charts, and the passages that changed most.", typed=Path),
    ] = None
    markdown: Annotated[str | Path | None, Flag(MARKDOWN_HELP, typed=Path)] = None
    save_base: Annotated[
        str | Path | None,
        Flag(
            "Also store BASE's predictions, with the text. That file can later stand in for both.", "FILE", typed=Path
        ),
    ] = None
    revision: Annotated[str | None, finding("The branch, tag or commit of BASE on the Hub.")] = None
    subfolder: Annotated[str | None, finding("The folder inside BASE that holds the model.")] = None
    other_revision: Annotated[str | None, finding("The branch, tag or commit of OTHER on the Hub.")] = None
    other_subfolder: Annotated[str | None, finding("The folder inside OTHER that holds the model.")] = None
    adapter_base: AdapterBase = None
    base: Any = None  # here it is the model to compare with
    precision: str | None = None


@dataclass(frozen=True, kw_only=True)
class ServeJob(Job, LoadOptions, ServerOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class TrainJob(Job, SourceOptions, Hardware, LabelOptions, SourceField, TrainSettings):
    provider: Annotated[str, running("Where to run. Training takes only cpu.")] = "cpu"
    provider_options: None = None
    task: None = None


@dataclass(frozen=True, kw_only=True)
class EvalJob(Job, LoadOptions):
    tasks: Annotated[
        list[str],
        Flag(
            "The harness's task names, or YAML files. Put commas between several, or repeat it.",
            names=("--tasks", "-t"),
            parse=at_commas,
        ),
    ]
    include_path: Annotated[Path | None, Flag("Also look for task files in this folder.")] = None
    num_fewshot: Annotated[
        int | None,
        Flag(
            "How many solved examples go in front of each question. Default: the task's own.",
            names=("--num-fewshot", "-f"),
        ),
    ] = None
    limit: Annotated[int | None, Flag("Use only this many documents of each task.")] = None
    apply_chat_template: Annotated[bool, Flag("Put each question into the model's chat template.")] = False
    system_instruction: Annotated[str | None, Flag("A system prompt to go in front of each question.")] = None
    fewshot_as_multiturn: Annotated[
        bool, Flag("Give each solved example its own turns. The default with a chat template.")
    ] = False
    no_fewshot_as_multiturn: Annotated[bool, Flag("Put the solved examples and the question into one message.")] = False
    chat_template_args: Annotated[
        str | None, Flag('Variables for the chat template, such as {"enable_thinking": false}.', "JSON")
    ] = None
    seed: Annotated[
        str | None, Flag("The seed for the solved examples and for sampling: one number, or four as lm-eval takes.")
    ] = None
    gen_kwargs: Annotated[
        list[str] | None,
        Flag("Settings for tasks that generate, such as max_gen_toks=64,temperature=0.7,do_sample=true.", "KEY=VALUE"),
    ] = None
    output_path: Annotated[
        Path | None,
        Flag("Write the results under this folder, or beside this .json name.", names=("--output-path", "-o")),
    ] = None
    log_samples: Annotated[
        bool, Flag("Also write each document's prompt and answer there.", names=("--log-samples", "-s"))
    ] = False
    use_cache: Annotated[
        str | None,
        Flag(
            "Keep each answer in PATH_rank0.db as it comes, and reuse it. An interrupted run then goes on from there.",
            "PATH",
            names=("--use-cache", "-c"),
        ),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("--limit", self.limit)
        check_count("--num-fewshot", self.num_fewshot, least=0)
        if self.fewshot_as_multiturn and self.no_fewshot_as_multiturn:
            raise OnnxLossError("--fewshot-as-multiturn and --no-fewshot-as-multiturn contradict each other. Keep one.")
        if self.log_samples and self.output_path is None:
            raise OnnxLossError("--log-samples writes files. Say where with --output-path.")
        if self.include_path is not None and not self.include_path.is_dir():
            raise OnnxLossError(f"{self.include_path} is not a folder. Check --include-path.")
        if not self.apply_chat_template and (self.fewshot_as_multiturn or self.chat_template_args is not None):
            raise OnnxLossError("--fewshot-as-multiturn and --chat-template-args need --apply-chat-template. Pass it.")
