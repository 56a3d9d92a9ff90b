"""Turns the model that `sample` would open into the settings of a run that distils it."""

import logging
from contextlib import suppress
from typing import Any

from mindone_opensora.base.errors import UserError, logging_only_errors
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.config.distillation import DISTILLATION_CONFIG
from mindone_opensora.config.load import Layer, flatten, options_of, read_layers, train_schema
from mindone_opensora.config.sampling import SampleConfig, SamplingConfig
from mindone_opensora.sampling.experts import Experts, open_experts, with_loras
from mindone_opensora.sampling.generator import architecture_of, defaults_of
from mindone_opensora.sampling.settings import Defaults, size_of
from mindone_opensora.weights import lora, run
from mindone_opensora.weights.identify import format_of
from mindone_opensora.weights.lora.kept import Lora, base_loras
from mindone_opensora.weights.lora.of_runs import trigger_words
from mindone_opensora.weights.model import open_unmerged
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_SETTLED_APART = ("expert", "boundary_ratio", "image_size", "num_frames")  # of the options in a run's record


def _model_source(base: Weights, own: Weights | None) -> str:
    """A LoRA's run has kept its model, which may have left its first place since."""
    if not (own and "kept_base" in own.config):
        return base.origin
    with suppress(UserError):
        if lora.sampled_digest(open_weights(base.origin)) == own.config.get("base_sampled_digest"):
            return base.origin
    return str(own.config["kept_base"])


def _lora_source(adapter: Weights) -> str:
    return str(adapter.files[0]) if adapter.files[0].parent.name == run.START_LORAS else adapter.origin


def _weights(experts: Experts, teacher: SamplingConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {"expert": "both"} if len(experts.bases) == 2 else {}
    for place, (base, ending) in enumerate(zip(experts.bases, ("", "_2"), strict=False)):
        own = experts.own_pair[place] if experts.own_pair else experts.own_lora if place == experts.place else None
        loras: list[Lora] = list(experts.loras[place])
        if place and teacher.ckpt_path_2:  # sampling has merged it already, if it is a LoRA
            with logging_only_errors():
                base, own = open_unmerged(teacher.ckpt_path_2, ema=True)
            loras[:0] = [(own, 1.0)] if own else []
        loras[:0] = base_loras(own.config, base) if own else []
        settings[f"pretrained_model_path{ending}"] = _model_source(base, own)
        settings[f"base_lora_path{ending}"] = [_lora_source(adapter) for adapter, _ in loras]
        settings[f"base_lora_strength{ending}"] = [strength for _, strength in loras]
    return settings


def _trigger_word(experts: Experts) -> dict[str, Any]:
    """Without the word that its teacher's run was trained with, a student would never practise the subject."""
    trained = [*experts.bases, *(adapter for loras in experts.loras for adapter, _ in loras)]
    words = list(dict.fromkeys(word for weights in trained for word in trigger_words(weights)))
    if len(words) > 1:
        log.warning("The teacher has the trigger words %s. See that the prompts use them.", ", ".join(words))
    return {"trigger_word": words[0]} if len(words) == 1 else {}


def _as_sampled(defaults: Defaults) -> dict[str, Any]:
    usual = defaults.under(SampleConfig())
    frames, *sides = size_of(usual.video)
    return {"num_frames": frames, "image_size": sides, "target_fps": usual.video.fps, "aes": usual.sampling.aes}


def with_teacher(teacher: SamplingConfig, given: list[Layer]) -> list[Layer]:
    """Put the user's config between the usual recipe and what the teacher decides, which leaves it its size."""
    experts = with_loras(open_experts(teacher), teacher)
    named = experts.bases[experts.place]
    with logging_only_errors():  # the run merges them again, and tells of it then
        merged = experts.merged()
    architecture = architecture_of(named)
    defaults = defaults_of(experts, merged, architecture, teacher.model_path)
    defaults.model.require_flow()
    own = defaults.model.as_a_teacher(architecture, defaults.source)
    usual = read_layers(own.pop("base", DISTILLATION_CONFIG))
    family = Layer(
        named.origin, {"family": next(n for n in FAMILIES.names() if format_of(named) in FAMILIES[n].formats)}
    )
    options = options_of(train_schema([*usual, family]))
    for layer in given:
        if layer.settings.get("family", family.settings["family"]).lower() != family.settings["family"]:
            raise UserError(f"{layer.origin} is for another family than {named.origin}.", "Leave out -c.")
    stated = {name: value for layer in given for name, value in flatten(layer, options).items() if value}
    weights = _weights(experts, teacher)
    for name in ("base_lora_path", "base_lora_path_2"):
        if stated.get(name, weights.get(name)) != weights.get(name):
            raise UserError(f"The config sets {name}, and ckpt_path names the teacher.", "Give its LoRAs as lora_path.")
    record = {name: value for name, value in defaults.record.items() if name not in _SETTLED_APART}
    if "model_path" not in stated or "vae_checkpoint" in record:  # or a config's pipeline would be fetched for nothing
        record = {"model_path": None} | record
    unstated = {
        name: value
        for name, value in (own | _as_sampled(defaults) | _trigger_word(experts)).items()
        if name not in stated
    }
    decided = {name: value for name, value in (record | weights | unstated).items() if name in options}
    return [*usual, *given, family, Layer(named.origin, decided)]
