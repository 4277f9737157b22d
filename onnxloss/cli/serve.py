import sys

from onnxloss.cli import flags, terminal
from onnxloss.errors import require
from onnxloss.options.jobs import ServeJob


def command(*, model: flags.Model, job: ServeJob, json: flags.Json = False) -> None:
    """Keep a model loaded, and answer OpenAI's and vLLM's clients with its log-probabilities.

    Example: onnxloss serve gpt2
    """
    require("serve", "The server", "starlette", "uvicorn", "prometheus_client")
    from onnxloss.jobs import serve

    def announce(facts: dict[str, object]) -> None:
        if json:
            terminal.print_json(facts)
            sys.stdout.flush()

    serve.run(model, job, announce)
