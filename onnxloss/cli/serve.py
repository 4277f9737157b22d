from onnxloss.cli import flags
from onnxloss.errors import require
from onnxloss.options.jobs import ServeJob


def command(*, model: flags.Model, job: ServeJob) -> None:
    """Keep a model loaded, and answer OpenAI's and vLLM's clients with its log-probabilities.

    Example: onnxloss serve gpt2
    """
    require("serve", "The server", "starlette", "uvicorn", "prometheus_client")
    from onnxloss.jobs import serve

    serve.run(model, job)
