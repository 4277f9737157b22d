"""Where a transformers checkpoint or a LoRA adapter lies. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from onnxloss.errors import MachineError, OnnxLossError
from onnxloss.store import model_config
from onnxloss.store.location import ADAPTER_CONFIG_FILE, Location


@dataclass(frozen=True)
class Checkpoint:
    """A model's weights, and the adapter to apply to them, if any. A folder may hold both."""

    weights: Location
    adapter: Location | None = None

    def tokenizer_location(self) -> Location:
        """The nearest that has one: an adapter's own, and a subfolder's own, come first."""
        places = [self.adapter, self.weights] if self.adapter else [self.weights]
        *nearer, last = dict.fromkeys(location for place in places for location in (place, place.root))
        return next((location for location in nearer if location.has_tokenizer()), last)


def find(given: Location, base: Location | None = None) -> Checkpoint:
    """`base` stands in for the model that an adapter names."""
    adapter_config = given.adapter_config_file()
    if adapter_config is None:
        if base is not None:
            raise OnnxLossError(f"--base names the model under an adapter, and {given} is no adapter. Leave it out.")
        return Checkpoint(given)
    if base is None:
        base = given if given.is_local and given.has_weights_here() else _named_base(given, adapter_config)
        if base.name == given.name and base.adapter_config_file() == adapter_config:
            raise OnnxLossError(
                f"{given} holds both a whole model and an adapter, which may have been merged into it already. If it "
                f"was, move {ADAPTER_CONFIG_FILE} out of that folder. If not, pass the same folder as --base."
            )
    if (of_base := base.adapter_config_file()) and not of_base.parent.samefile(adapter_config.parent):
        raise OnnxLossError(
            f"{base}, the base of {given}, is an adapter too. Merge that one with peft's merge_and_unload(), save it, "
            "and pass it as --base."
        )
    return Checkpoint(base, given)


def _named_base(adapter: Location, config_file: Path) -> Location:
    config = model_config.read_json(config_file)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise OnnxLossError(f"The adapter {adapter} does not name its base model. Name it with --base.")
    base = Location(name, None if Path(name).is_dir() else config.get("revision"))
    try:
        base.config_file()
    except MachineError:
        raise
    except OnnxLossError as error:
        raise OnnxLossError(
            f"The adapter {adapter} was made for {name}, which cannot be found. Say where it is with --base. {error}"
        ) from error
    return base
