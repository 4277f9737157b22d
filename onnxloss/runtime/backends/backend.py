"""What a backend is. Its methods do what suits any device, and a provider's own class overrides them."""

import contextlib
import dataclasses
import io
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.graph import precision
from onnxloss.graph.contract import BodySignature, Halves, Lowering
from onnxloss.options.models import RunOptions
from onnxloss.runtime import installation
from onnxloss.runtime.backends import placement
from onnxloss.runtime.batch import AnyBatch
from onnxloss.store import model_config
from onnxloss.store.manifest import Manifest

if TYPE_CHECKING:
    from onnxloss.runtime.session import Session

_TRY_THE_CPU = "Try --provider cpu. It said:"
_HEADS_WITHOUT_A_CONFIG = 128  # as many as the largest models have
_LONGEST_CAUSE = 600  # characters
_BEFORE_THE_CAUSE = re.compile(r"Status Message: |\[ONNXRuntimeError\] : \d+ : \w+ : ")
_PLACE_IN_CODE = re.compile(r"\S+\.(cc|h|cu):\d+ ([^()]*\([^()]*\) )?")


@dataclass(frozen=True)
class Backend:
    name: str  # as in --provider
    lowering: Lowering

    batch_tokens: int  # unless the user gives --batch-tokens
    row_tokens: int | None  # texts are packed into rows of this width; None makes one row of the whole batch
    max_padding: float  # the largest share of a batch that may be padding

    # How many targets the head takes at a time. An attached graph's head always holds slice * vocabulary logits.
    loss_slice: int  # for the loss, which holds slice * tile_width logits
    logits_slice: int  # for anything more, which holds slice * vocabulary logits a few times over

    buffer_bytes: int = 2**27  # the most for one tensor of attention's scores, where its lowering bounds them

    is_device: ClassVar[bool] = True  # False for the CPU, where every export is proved first
    is_exact: ClassVar[bool] = False  # it never rounds more coarsely than a graph says
    takes_tf32: ClassVar[bool] = False
    gpus: ClassVar[int] = 0  # that a worker of a cluster needs
    keeps_memory: ClassVar[bool] = False  # a session holds on to what its largest batch took
    weights_shortage: ClassVar[str] = "the model's weights. Free some memory, or use a folder that was exported in int8"
    about_fp16: ClassVar[str | None] = None  # why model.onnx may fail a check there, where the runner passes
    where: ClassVar[str] = ""  # after "Out of memory"

    @property
    def title(self) -> str:
        return f"The {self.name} provider"

    def with_lowering(self, **changes: Any) -> Self:
        return dataclasses.replace(self, lowering=dataclasses.replace(self.lowering, **changes))

    def tuned_for(self, options: RunOptions) -> "Backend":
        """This backend as it should be on this machine. Refuses the options that it cannot take."""
        raise NotImplementedError

    def ensure_usable(self) -> None:
        """Fail before any slow work if it cannot run."""
        ort = installation.runtime()
        if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
            raise MachineError(
                f"--provider {self.name} needs ONNX Runtime 1.24, and this is {ort.__version__}. Upgrade it."
            )

    def plainer(self, manifest: Manifest) -> dict[str, "Backend"]:
        """What to try, in order, if this gives wrong answers. Each key says what is given up."""
        plain = self.with_standard_operators().with_lowering(unfused=True)
        ladder = {"in standard operators alone": plain}
        stays_in_fp16 = precision.of(manifest).multiplies_fp16 and not manifest.source.attached
        if stays_in_fp16 and plain.lowering.halves is not Halves.WIDE_PRODUCTS:
            ladder["in standard operators, and multiplies in fp32"] = plain.with_lowering(halves=Halves.WIDE_PRODUCTS)
        return ladder

    def with_standard_operators(self) -> Self:
        return self.with_lowering(standard_operators=True)

    def describe_device(self, options: RunOptions) -> object:
        """All that is known of the device and its software. A proof is made again when this changes."""
        devices = installation.runtime().get_ep_devices()
        hardware = {(own.device.vendor_id, own.device.device_id, str(own.device.metadata)) for own in devices}
        return platform.platform(), installation.processor(), sorted(hardware), installation.runtime().__version__

    def refuse_model(self, manifest: Manifest) -> None:
        """One that it is known to get wrong."""

    def refuse_batch(self, batch: AnyBatch, signature: BodySignature, folder: Path, options: RunOptions) -> None:
        """One that it is known to get wrong."""

    def most_logits(self) -> int:
        """That one tensor of the head may hold."""
        return sys.maxsize

    def thread_count(self, options: RunOptions) -> int:
        """0 leaves it to ONNX Runtime."""
        return options.threads or 0

    def arithmetic(self) -> contextlib.AbstractContextManager:
        """What a session opens and runs inside."""
        return contextlib.nullcontext()

    def turn(self) -> contextlib.AbstractContextManager:
        """Held while a session opens, runs or closes, and while a value on the device is freed."""
        return contextlib.nullcontext()

    def open(self, graph: bytes | str, settings: Any, options: RunOptions, is_head: bool) -> Any:
        """An `InferenceSession`. It never turns into the CPU's unannounced."""
        ort = installation.runtime()
        ort.set_default_logger_severity(settings.log_severity_level)  # providers log there too
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with contextlib.redirect_stdout(io.StringIO()):  # it prints advice, and standard output may be JSON
            runtime_name, providers = self.add_to(settings, options)
            session = ort.InferenceSession(graph, settings, providers=providers, enable_fallback=0)
        if runtime_name not in session.get_providers():
            raise self.did_not_start()
        self.judge_placement(placement.heavy_nodes_on_cpu(session, self.title, may_all_be=is_head))
        return session

    def add_to(self, settings: Any, options: RunOptions) -> tuple[str, list[Any] | None]:
        """Returns ONNX Runtime's name for the provider, and the `providers` argument of a session."""
        raise NotImplementedError

    def judge_placement(self, left_to_cpu: Mapping[str, int]) -> None:
        placement.warn_of(left_to_cpu, self.title)

    def run_bodies(self, body: "Session", all_feeds: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The head's inputs for each batch."""
        all_outputs = body.run_together(all_feeds)
        return [own | {"hidden": own["hidden"].reshape(-1, own["hidden"].shape[-1])} for own in all_outputs]

    def did_not_start(self) -> OnnxLossError:
        return MachineError(f"{self.title} did not start. Check its libraries and options; --verbose shows its log.")

    def load_error(self, error: Exception, options: RunOptions) -> OnnxLossError:
        """For ONNX Runtime's own, unless that is a lack of memory."""
        if options.provider_options and "option" in str(error).lower():
            return MachineError(f"{self.title} refused a --provider-option: {cause_of(error)}")
        return OnnxLossError(f"{self.title} could not load the model. {_TRY_THE_CPU} {cause_of(error)}")

    def run_error(self, error: Exception) -> OnnxLossError:
        return OnnxLossError(f"{self.title} could not run the model. {_TRY_THE_CPU} {cause_of(error)}")


def largest_tensor(batch: AnyBatch, widest_product: int, has_scores: bool, folder: Path) -> tuple[int, str]:
    """How many numbers the largest tensor of a batch has, and the batch's size in words."""
    heads = 0
    if has_scores:
        heads = model_config.attention_sizes(model_config.read([folder])).get("heads", _HEADS_WITHOUT_A_CONFIG)
    return max(
        (rows * width * max(widest_product, heads * keys), f"A batch of {rows:,} x {width:,} tokens, with its padding,")
        for rows, width, keys in batch.attention_shapes
    )


def cause_of(error: Exception) -> str:
    """A provider's error comes at the end of the names of each node and C++ function that it passed through."""
    innermost = _BEFORE_THE_CAUSE.split(str(error))[-1]
    return " ".join(_PLACE_IN_CODE.sub("", innermost).split())[:_LONGEST_CAUSE]
