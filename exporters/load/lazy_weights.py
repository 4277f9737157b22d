"""Float32 weights that take no float32 memory, so that an 8B model can be run and traced on a small machine.

A checkpoint's bf16 and fp16 matrices stay in its mapped files. Each is wrapped in a `LazyWeight`, which the model's
code sees as a float32 tensor, and which is widened only for the one operation that reads it. Widening is exact, so
the results are those of the model in float32. A quantised matrix is kept as its codes in the same way.
"""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import core_model_loading

from onnxloss import patching
from onnxloss.exporters.load import coded_weights
from onnxloss.graph.precision.quantised.coded import Rows
from onnxloss.notices import warn
from onnxloss.store import cache

aten = torch.ops.aten

_HALF_TYPES = (torch.bfloat16, torch.float16)
_NUMBERS_AT_A_TIME = 2**21  # widened for one part of a product; so few stay in the processor's cache
_MOST_BYTES_IN_MEMORY = 2**25
_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor)
_REARRANGEMENTS = (aten.cat.default, aten.stack.default, aten.clone.default)  # as when experts are stacked at load


class LazyWeight(Tensor):
    """A float32 tensor whose values are kept in `stored`: a tensor, codes, or a function that computes a tensor.

    `LazyWeight(tensor)` and `LazyWeight(rows)` store what they are given. `LazyWeight(tensor, compute)` takes only the
    tensor's shape.
    """

    stored: Tensor | Rows | Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor | Rows, compute: Callable[[], Tensor] | None = None) -> "LazyWeight":
        layout = torch.empty(like.shape, device="meta") if isinstance(like, Rows) else like
        weight = Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=torch.float32, device=torch.device("cpu")
        )
        weight.stored = compute or like
        return weight

    def read(self) -> Tensor:
        """The values, in the type that they are stored in, or else in float32. They must not be written."""
        if isinstance(self.stored, Rows):
            return coded_weights.values(self.stored)
        return self.stored() if callable(self.stored) else self.stored

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        stored = rows_of(values) or (values.read() if isinstance(values, LazyWeight) else values.detach())
        Tensor.data.__set__(self, LazyWeight(stored))  # type: ignore[attr-defined]  # for its shape
        self.stored = stored

    def __deepcopy__(self, _: Any) -> Tensor:
        return torch.nn.Parameter(self, self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyWeight({list(self.shape)})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = coded_weights.apply(operator, *tree_map_only(LazyWeight, lambda x: rows_of(x) or x, args), **kwargs)
        if result is not NotImplemented:
            return tree_map_only(Rows, LazyWeight, result)
        if operator is aten.detach.default and callable(args[0].stored):  # as a view, it would be computed
            return LazyWeight(args[0], compute=args[0].stored)
        if operator.is_view:
            return tree_map_only(Tensor, LazyWeight, operator(args[0].read(), *args[1:], **kwargs))
        if operator in _LOOKUPS and isinstance(args[0], LazyWeight):
            return operator(args[0].read(), *args[1:], **kwargs).float()
        if operator in (aten.mm.default, aten.addmm.default) and isinstance(args[-1], LazyWeight) and not kwargs:
            *bias, x = map(values, args[:-1])
            product = _multiply_in_parts(x, args[-1].read())
            return product.add_(bias[0]) if bias else product
        if operator in _REARRANGEMENTS and all(isinstance(x, LazyWeight) for x in tree_leaves(args[0])):
            stored = tree_map_only(LazyWeight, LazyWeight.read, args[0])
            return LazyWeight(_moved_to_disk(operator(stored, *args[1:], **kwargs)))
        if operator._schema.is_mutable and isinstance(args[0], LazyWeight):
            return _write(args[0], operator, *tree_map_only(LazyWeight, values, (args[1:], kwargs)))
        args, kwargs = tree_map_only(LazyWeight, values, (args, kwargs))
        return operator(*args, **kwargs)


def as_float32(weight: Tensor) -> Tensor:
    """On the CPU, and sharing the storage of `weight` where it can. Vectors are small, and are widened at once."""
    weight = weight.detach() if isinstance(weight, LazyWeight) else weight.detach().cpu()
    if weight.ndim < 2:
        return values(weight).float()
    return LazyWeight(weight) if weight.dtype in _HALF_TYPES else weight.float()


def values(weight: Tensor) -> Tensor:
    """As a plain tensor."""
    return weight.read().float() if isinstance(weight, LazyWeight) else weight


def rows_of(weight: Tensor) -> Rows | None:
    """None unless it is quantised."""
    return weight.stored if isinstance(weight, LazyWeight) and isinstance(weight.stored, Rows) else None


def is_quantised(model: torch.nn.Module) -> bool:
    return any(map(rows_of, model.parameters()))


def stored_type(weight: Tensor) -> torch.dtype:
    return weight.stored.dtype if isinstance(weight, LazyWeight) and torch.is_tensor(weight.stored) else weight.dtype


def as_array(weight: Tensor) -> Any:
    """The values in their stored type, or their codes, with no copy."""
    if (rows := rows_of(weight)) is not None:
        return rows
    stored = weight.read() if isinstance(weight, LazyWeight) else weight.detach()
    if stored.dtype == torch.bfloat16:  # which NumPy itself lacks
        return stored.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return stored.numpy()


def replace_all(model: torch.nn.Module, replacement: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
    """Give `model` another parameter for each lazy one. Returns those that it had, each by its first name."""
    replaced = {name: weight for name, weight in model.named_parameters() if isinstance(weight, LazyWeight)}
    new = {id(weight): torch.nn.Parameter(replacement(weight), requires_grad=False) for weight in replaced.values()}
    for module in model.modules():
        for name, weight in module._parameters.items():
            module._parameters[name] = new.get(id(weight), weight)
    return dict(replaced)


@contextlib.contextmanager
def while_loading() -> Iterator[None]:
    """Within the block, `from_pretrained` in float32 gives lazy weights. transformers has no option for that."""
    read_and_cast = getattr(core_model_loading, "_materialize_copy", None)
    if read_and_cast is None:
        warn("With this release of transformers, export holds the whole model in memory. Upgrade onnxloss.")
        yield
        return

    def read(tensor: Any, device: Any = None, dtype: Any = None) -> Tensor:
        if dtype != torch.float32 or str(device) != "cpu":
            return read_and_cast(tensor, device, dtype)
        return as_float32(read_and_cast(tensor, device, None))

    with patching.replaced(core_model_loading, "_materialize_copy", read):
        yield


def _multiply_in_parts(x: Tensor, matrix: Tensor) -> Tensor:
    """x @ matrix, where only some columns of the matrix are in float32 at a time."""
    product = x.new_empty(x.shape[0], matrix.shape[1])
    step = max(_NUMBERS_AT_A_TIME // matrix.shape[0], 1)
    for columns, result in zip(matrix.split(step, dim=1), product.split(step, dim=1), strict=True):
        torch.mm(x, columns.float(), out=result)
    return product


def _write(weight: LazyWeight, operator: Any, args: Any, kwargs: Any) -> Tensor:
    """An operation in place acts on a copy, since the stored values are the checkpoint's or a live model's."""
    if not isinstance(weight, torch.nn.Parameter):  # a view, whose parameter would never see the change
        raise RuntimeError(
            "it writes into a part of a weight that is not stored in float32. Save the model in float32 first"
        )
    weight.stored = _moved_to_disk(operator(weight.read().to(torch.float32, copy=True), *args, **kwargs))
    return weight


def _moved_to_disk(tensor: Tensor) -> Tensor:
    """A large tensor moves to a nameless file, and is mapped from there."""
    if tensor.nbytes <= _MOST_BYTES_IN_MEMORY or not tensor.is_contiguous():
        return tensor
    with tempfile.TemporaryFile(dir=cache.scratch()) as file:
        file.write(tensor.view(torch.uint8).numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, mode="c")).view(tensor.dtype).view(tensor.shape)
