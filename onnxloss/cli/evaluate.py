from pathlib import Path
from typing import Annotated

from typer import Option

from onnxloss.cli import options, terminal
from onnxloss.errors import OnnxLossError
from onnxloss.notices import warn


def command(
    model: options.Model,
    tasks: Annotated[
        list[str],
        Option(
            "--tasks", "-t", help="The harness's task names, or YAML files. Put commas between several, or repeat it."
        ),
    ],
    include_path: Annotated[Path | None, Option(help="Also look for task files in this folder.")] = None,
    num_fewshot: Annotated[
        int | None,
        Option(
            "--num-fewshot",
            "-f",
            help="How many solved examples go in front of each question. Default: the task's own.",
        ),
    ] = None,
    limit: Annotated[int | None, Option(help="Use only this many documents of each task.")] = None,
    apply_chat_template: Annotated[
        bool,
        Option("--apply-chat-template", help="Put each question into the model's chat template."),
    ] = False,
    system_instruction: Annotated[str | None, Option(help="A system prompt to go in front of each question.")] = None,
    fewshot_as_multiturn: Annotated[
        bool,
        Option(
            "--fewshot-as-multiturn", help="Give each solved example its own turns. The default with a chat template."
        ),
    ] = False,
    no_fewshot_as_multiturn: Annotated[
        bool, Option("--no-fewshot-as-multiturn", help="Put the solved examples and the question into one message.")
    ] = False,
    chat_template_args: Annotated[
        str | None,
        Option(metavar="JSON", help='Variables for the chat template, such as {"enable_thinking": false}.'),
    ] = None,
    seed: Annotated[
        str | None, Option(help="The seed that picks the solved examples: one number, or four as lm-eval takes them.")
    ] = None,
    batch_size: Annotated[str | None, Option(hidden=True)] = None,  # lm-eval's users type it
    provider: options.Provider = "cpu",
    provider_option: options.ProviderOption = None,
    threads: options.Threads = None,
    batch_tokens: options.BatchTokens = None,
    tf32: options.Tf32 = False,
    precision: options.CachedPrecision = None,
    tokenizer: options.Tokenizer = None,
    revision: options.Revision = None,
    subfolder: options.Subfolder = None,
    base: options.Base = None,
    task: options.Task = None,
    trust_remote_code: options.TrustRemoteCode = False,
    allow: options.Allow = None,
    json: options.Json = False,
    verbose: options.Verbose = False,
) -> None:
    """Run tasks of lm-evaluation-harness on a model.

    Example: onnxloss eval gpt2 --tasks arc_easy --num-fewshot 5
    """
    from onnxloss.jobs.harness import evaluate
    from onnxloss.jobs.load import LoadOptions

    if fewshot_as_multiturn and no_fewshot_as_multiturn:
        raise OnnxLossError("--fewshot-as-multiturn and --no-fewshot-as-multiturn contradict each other. Keep one.")
    if batch_size is not None:
        warn("--batch-size has no effect, since all requests are batched together. --batch-tokens sets their size.")
    job = evaluate.EvalJob(
        tasks=options.split_at_commas(tasks),
        include_path=include_path,
        num_fewshot=num_fewshot,
        limit=limit,
        apply_chat_template=apply_chat_template,
        system_instruction=system_instruction,
        fewshot_as_multiturn=False if no_fewshot_as_multiturn else fewshot_as_multiturn or None,
        chat_template_args=chat_template_args,
        seed=seed,
    )
    run = options.run_options(provider, threads, batch_tokens, tf32, provider_option)
    loading = LoadOptions(
        run, precision and precision.value, tokenizer, trust_remote_code, revision, subfolder, base, task
    )

    evaluation = evaluate.run(model, job, loading)

    if json:
        terminal.print_json(evaluation.results | {"notices": list(map(vars, evaluation.notices))})
    else:
        print(terminal.as_text(evaluation.table))
