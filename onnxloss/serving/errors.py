"""What a client is told when its request fails, in OpenAI's form."""

import traceback
from concurrent.futures import CancelledError
from typing import Any

from onnxloss import progress
from onnxloss.errors import MachineError, OnnxLossError

ABANDONED = 499  # nginx's status for a client that has left


class HttpError(Exception):
    """`param` is the field of the body that is at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.message, self.param, self.status, self.code = message, param, status, code

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def for_the_client(error: BaseException, is_its_fault: bool = True) -> HttpError:
    """A fault of our own is logged without its message, which could quote a client's text."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, CancelledError):
        return HttpError("The request was given up.", status=ABANDONED)
    if isinstance(error, MachineError | MemoryError):
        return HttpError(str(error) or "Out of memory.", status=503)
    if isinstance(error, OnnxLossError):
        return HttpError(str(error), status=400 if is_its_fault else 500)
    frames = traceback.format_tb(error.__traceback__)
    progress.status.error(
        "%s. This is a fault in onnxloss. Please report it:\n%s", type(error).__name__, "".join(frames)
    )
    return HttpError("This is a fault in onnxloss. The server's log has more. Please report it.", status=500)
