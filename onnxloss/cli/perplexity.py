from onnxloss.cli import flags, terminal
from onnxloss.options.jobs import PerplexityJob


def command(
    *,
    model: flags.Model,
    files: flags.Files = None,
    text: flags.Text = None,
    job: PerplexityJob,
    json: flags.Json = False,
) -> None:
    """Measure one perplexity for a whole corpus.

    Example: onnxloss perplexity gpt2 book.txt --window 512
    """
    from onnxloss.jobs import perplexity

    flags.refuse_no_input(files, text)
    result = perplexity.run(model, files or [], text or [], job)

    if json:
        document = dict(vars(result.perplexity))
        if job.per_token:
            document["per_token"] = [{"token": token, "loss": loss} for token, loss in result.tokens]
        terminal.print_json(document)
        return
    if job.per_token:
        _print_tokens(result.tokens)
    terminal.print_table(result.perplexity.table())


def _print_tokens(tokens: list[tuple[str, float | None]]) -> None:
    if terminal.is_terminal():
        print(terminal.shaded(tokens))
    else:
        for token, loss in tokens:
            figure = "" if loss is None else f"{loss:.4f}"
            print(f"{figure}\t{token!r}")
    print()
