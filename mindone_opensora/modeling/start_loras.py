"""The LoRAs that a run starts from: those that are merged into its model, and the one that it continues."""

import dataclasses
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.few_steps import FewSteps
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.start import Start
from mindone_opensora.weights import lora
from mindone_opensora.weights.distilled import few_steps_of
from mindone_opensora.weights.expert_names import sides_of_loras, sure_side
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora import kept
from mindone_opensora.weights.lora.continuing import at_strength
from mindone_opensora.weights.lora.files import format_of_lora
from mindone_opensora.weights.lora.kept import BASE_LORAS, INITIAL_LORA, Lora
from mindone_opensora.weights.model import open_loras
from mindone_opensora.weights.store import Weights, as_weights

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class StartLoras:
    merged: Sequence[Lora] = ()
    continued: Weights | None = None  # on resuming, as the checkpoint has it
    record: Fields = dataclasses.field(default_factory=dict)  # for the config of the run's own LoRA
    to_keep: Sequence[tuple[Weights, Fields]] = ()  # with their entries

    def keep(self, output: Path) -> None:
        for adapter, entry in self.to_keep:
            kept.keep(adapter, entry, output)


def _given(start: Start, shapes: Weights, kind: str) -> list[Lora]:
    """Open those of the option `kind`_lora_path that are for this model."""
    paths, strengths = (getattr(start.config, f"{kind}_lora_{name}") for name in ("path", "strength"))
    loras = open_loras(shapes, None, paths, strengths or None, True, f"{kind}_lora_strength")
    if start.is_paired and not (kind == "base" and start.config.places_base_loras()):
        sides = sides_of_loras([adapter for adapter, _ in loras], "high")
        loras = [each for each, side in zip(loras, sides, strict=True) if side == start.side]
    for adapter, strength in loras:
        if start.side and (side := sure_side(adapter)) not in (None, start.side):
            raise UserError(
                f"{adapter.origin} is for the {side}-noise expert, and the run trains the other.",
                f"Leave it out of {kind}_lora_path, or pass --expert both.",
            )
        lora.require_fit(shapes, adapter)
        whose = f"The {start.side}-noise expert" if start.side else "The run"
        log.info("%s takes %s as its %s LoRA, at strength %g.", whose, adapter.origin, kind, strength)
    return loras


def _shapes_of(start: Start, architecture: loading.Architecture) -> Weights:
    """A LoRA is placed by the model's names and shapes alone, which `plan` knows without its weights."""
    return dataclasses.replace(loading.new_weights(architecture, 0), origin=start.config.source() or "the model")


def _of_the_checkpoint(start: Start, config: Fields, architecture: loading.Architecture) -> StartLoras:
    """The run may go on in another folder, which must then keep them too."""
    record = {key: config[key] for key in (BASE_LORAS, INITIAL_LORA) if key in config}
    if not record:
        return StartLoras()
    shapes = _shapes_of(start, architecture)
    merged = kept.base_loras(config, shapes)
    to_keep = [(adapter, entry) for (adapter, _), entry in zip(merged, config.get(BASE_LORAS, ()), strict=True)]
    if INITIAL_LORA not in record:
        return StartLoras(merged, None, record, to_keep)
    with suppress(UserError):  # training goes on without it, and only `evaluate` will miss it
        to_keep.append((kept.reopen(record[INITIAL_LORA], config, shapes)[0], record[INITIAL_LORA]))
    return StartLoras(merged, start.checkpoint.weights(ema=False), record, to_keep)


def open_start_loras(start: Start, architecture: loading.Architecture) -> StartLoras:
    if start.resumed:
        return _of_the_checkpoint(start, start.resumed, architecture)
    if not (start.config.base_lora_path or start.config.initial_lora_path):
        return StartLoras()
    shapes = _shapes_of(start, architecture)
    merged, initial = _given(start, shapes, "base"), _given(start, shapes, "initial")
    kept.check_bases([*merged, *initial])
    if len(initial) > 1:
        raise UserError(
            f"{initial[0][0].origin} and {initial[1][0].origin} would both be continued in one network.",
            "Give the other as base_lora_path. For two experts, put high_noise and low_noise in their names.",
        )
    new = [(adapter, kept.entry_of(adapter, strength)) for adapter, strength in (*merged, *initial)]
    record = {BASE_LORAS: [entry for _, entry in new[: len(merged)]]} if merged else {}
    if not initial:
        return StartLoras(merged, None, record, new)
    return StartLoras(merged, at_strength(*initial[0]), record | {INITIAL_LORA: new[-1][1]}, new)


def as_it_began(loras: StartLoras, start: Start, architecture: loading.Architecture) -> StartLoras:
    """Put the LoRA that a resumed run began with in place of the checkpoint's."""
    if not (start.resumed and INITIAL_LORA in loras.record):
        return loras
    initial = kept.reopen(loras.record[INITIAL_LORA], start.resumed, _shapes_of(start, architecture))
    return dataclasses.replace(loras, continued=at_strength(*initial))


def few_steps_at(start: Start, loras: StartLoras) -> FewSteps | None:
    """Return the schedule of the weights that a run starts from, if they or their LoRAs are distilled."""
    if start.resumes_whole_model:
        return few_steps_of(as_weights("the checkpoint", {}, config=start.resumed))
    adapters = [*filter(None, [loras.continued]), *(adapter for adapter, strength in loras.merged if strength > 0)]
    found = [few_steps_of(adapter, format_of_lora(adapter)) for adapter in adapters]
    return next(filter(None, found), few_steps_of(start.weights) if start.weights else None)
