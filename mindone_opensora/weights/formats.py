"""What a family states about the stored form of each of its networks."""

import copy
import logging
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.store import Tensors, Weights, renamed

log = logging.getLogger(__name__)

Shapes = Mapping[str, tuple[int, ...]]
Fields = dict[str, Any]  # of a config.json
Limit = Callable[[Any, Fields], bool]  # of a value, and the fields that were validated before it
# Far beyond any model. A damaged config must not make us build a network that exhausts the memory.
MAX_BLOCKS, _MAX_SIZE = 1000, 1 << 20
USUAL_PARTS = {"vae_checkpoint": "vae", "t5_model_name_or_path": "text_encoder"}


class Format(ABC):
    """One class of network on the disk. The defaults suit tensors that have PyTorch's names already."""

    name: ClassVar[str]  # the class, as a config.json names it
    aliases: ClassVar[tuple[str, ...]] = ()
    network: ClassVar[str]  # module:class of the Cell
    runner: ClassVar[str] = ""  # module:class of the DiffusionModel or Vae that runs the Cell
    library: ClassVar[Literal["transformers", "diffusers"]] = "transformers"  # whose folder an export imitates
    file_names: ClassVar[tuple[str, ...]] = ()  # of its weights in a folder, besides the standard names
    config_section: ClassVar[str] = "model"  # that describes it in a training config
    lora_layers: ClassVar[str] = ""  # for a denoiser whose LoRAs diffusers loads: a pattern of the layers' names
    image_layers: ClassVar[str] = ""  # a pattern in any name of the layers that only its forms with CLIP have
    # For each published schedule of few steps, a pattern in the names of the LoRAs, and one in those of whole models:
    distilled_names: ClassVar[Mapping[str, tuple[str, str]]] = {}
    expert_folders: ClassVar[tuple[str, ...]] = ()  # from noise to data, in its makers' own layout of a pipeline

    released: ClassVar[Fields]  # every field, with the released model's value
    limits: ClassVar[Mapping[str, Limit]] = {}  # what a value of the right type must also satisfy
    may_be_none: ClassVar[tuple[str, ...]] = ()
    # These change the results but no tensor's shape, so taking the released value is worth a line in the log.
    shapeless: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def recognises(self, names: Collection[str]) -> bool: ...

    def measure(self, shapes: Shapes) -> Fields:
        """Return the fields that the shapes tell. Missing and misshapen tensors tell nothing."""
        return {}

    def complete_config(self, weights: Weights, stated: Fields) -> Fields:
        """Take each field from `stated`, else from the shapes, else from the released model."""
        known = merged(self.measure(weights.shapes), stated)
        config = merged(self.released, known)
        self._validate(config, self.released, weights.origin)
        if assumed := [f"{field} {config[field]}" for field in self.shapeless if field not in known]:
            log.info("%s does not state these, so the released values are used: %s", weights.origin, ", ".join(assumed))
        return config

    def _validate(self, config: Fields, released: Fields, origin: str, prefix: str = "") -> None:
        for field, example in released.items():
            value = config[field]
            if isinstance(example, dict) and isinstance(value, dict):
                self._validate(value, example, origin, f"{field}.")
                continue
            valid = is_like(value, example) and (field not in self.limits or self.limits[field](value, config))
            if not valid and not (value is None and field in self.may_be_none):
                raise UserError(
                    f"{prefix}{field} of {origin} is {reprlib.repr(value)}, which is not supported.",
                    f"Correct the config or the weights; the released model has {example!r}.",
                )

    def from_pickle(self, saved: object) -> object:
        """Pick the network out of a checkpoint of its own trainer. Anything else is returned as it is."""
        return saved

    def from_port(self, tensors: Tensors) -> Tensors:
        """Undo the layouts that only the old port's files have."""
        return tensors

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        """Give the tensors of any older layout the network's names and shapes."""
        return tensors

    def to_port(self, tensors: Tensors) -> Tensors:
        """Give the tensors the names and layouts that the old port's converters write."""
        return norms_as_in_mindspore(tensors)

    def to_state_dict(self, tensors: Tensors) -> Tensors:
        """Add what PyTorch's `load_state_dict` expects besides the network's own tensors."""
        return tensors

    def exported_config(self, config: Fields) -> Fields:
        """Add the field by which the library chooses a class."""
        return config | {"_class_name" if self.library == "diffusers" else "model_type": self.name}

    def original_name(self, name: str) -> str | None:
        """Return a tensor's name in its makers' own layout, if they have another than the library's."""
        return None

    def comfy_name(self, name: str) -> str | None:
        """Return a tensor's name in ComfyUI, if that runs this network."""
        return self.original_name(name)

    def original_config(self, config: Fields) -> Fields:
        return config

    def is_original_pipeline(self, config: Fields) -> bool:
        """Whether a folder with this config.json has its makers' layout, in which the encoders lie beside it."""
        return False

    def pipeline_parts(self, pipeline: str, config: Fields) -> dict[str, str]:
        """Return where a pipeline keeps the encoders of a denoiser with this config.json, by the option for each."""
        return dict(USUAL_PARTS)

    def unrecorded_alpha(self, layers: Collection[str], rank: int) -> float | None:
        """Return the default alpha of its makers' trainer, if that records none and has likely made this LoRA."""
        return None

    def why_partial(self, names: Collection[str]) -> str:
        """Explain in a sentence, if these are the tensors of a simpler model that training can start from."""
        return ""

    def fit_to_model(self, weights: Weights, expected: Mapping[str, Sequence[int]]) -> tuple[Weights, list[str]]:
        """Return a run's first weights as the network takes them, and the tensors that keep their initial values."""
        return weights, []


def norms_as_in_mindspore(tensors: Tensors) -> Tensors:
    def rename(name: str) -> str:
        return re.sub(r"\.bias$", ".beta", re.sub(r"\.weight$", ".gamma", name)) if "norm" in name else name

    return renamed(tensors, rename, "The model")


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Fields:
    result = copy.deepcopy(dict(base))
    for field, value in over.items():
        if isinstance(value, Mapping) and isinstance(result.get(field), dict):
            result[field] = merged(result[field], value)
        else:
            result[field] = list(value) if isinstance(value, tuple) else copy.deepcopy(value)
    return result


def is_like(value: Any, example: Any) -> bool:
    if isinstance(example, list):
        return isinstance(value, list) and all(is_like(item, example[0]) for item in value)
    if isinstance(example, float):
        return type(value) in (int, float) and abs(value) < _MAX_SIZE
    return type(value) is type(example) and (type(value) is not int or 0 < value < _MAX_SIZE)


def untold(field: str, weights: Weights) -> UserError:
    return UserError(
        f"The tensors of {weights.origin} do not tell {field}, and the model is not of a released size.",
        "State it in a config.json beside the weights, or in the file given to `convert --config`.",
    )


def matching(pattern: str, names: Collection[str]) -> list[str]:
    return [name for name in names if re.match(pattern, name)]


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {name.removeprefix(prefix): shape for name, shape in shapes.items() if name.startswith(prefix)}


def count_blocks(pattern: str, shapes: Shapes) -> int:
    """Count the different numbers that follow the pattern. A stray large index must not ask for a huge model."""
    return len({found[1] for name in shapes if (found := re.match(rf"{pattern}\.(\d+)\.", name))})


def measured(**probes: Callable[[], Any]) -> Fields:
    """Return the result of each probe that finds the tensors it reads."""
    fields = {}
    for field, probe in probes.items():
        with suppress(LookupError, ZeroDivisionError):
            value = probe()
            if isinstance(value, bool) or value:
                fields[field] = value
    return fields
