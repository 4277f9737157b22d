"""Tell a lack of memory from a fault of the model. PyTorch raises RuntimeError for both."""

from onnxloss.errors import raise_if_out_of_memory


def raise_if_it_ran_out(error: BaseException, doing: str) -> None:
    raise_if_out_of_memory(error, f"Out of memory while PyTorch {doing}. Free some memory, or use a larger machine.")
