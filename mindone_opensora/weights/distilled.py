"""Whether some weights are distilled, and for which steps: as our runs record it, or as published ones are named."""

import re

from pydantic import ValidationError

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.few_steps import SCHEDULES, FewSteps
from mindone_opensora.weights.expert_names import telling_name
from mindone_opensora.weights.formats import Fields, Format
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.store import Weights

FEW_STEPS = "few_steps"  # its key in a config


def few_steps_of(weights: Weights, adapts: Format | None = None) -> FewSteps | None:
    """For a LoRA, `adapts` is the format of the network that it goes into."""
    if FEW_STEPS in weights.config:
        try:
            return FewSteps.model_validate(weights.config[FEW_STEPS])
        except ValidationError as error:
            reason = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise UserError(f"The schedule in {weights.origin} is damaged: {reason}.", "Export it again.") from None
    stored_as = adapts or recognise(weights.shapes)
    if not stored_as or sampling_defaults(weights):  # a run may be named after the weights that it began from
        return None
    name = re.sub(r"[\W_]+", " ", telling_name(weights.origin)).lower()
    for schedule, (of_loras, of_models) in stored_as.distilled_names.items():
        if (pattern := of_loras if adapts else of_models) and re.search(pattern, name):
            return SCHEDULES[schedule]
    return None


def recorded(few_steps: FewSteps | None) -> Fields:
    """Return what a config says of it."""
    return {FEW_STEPS: few_steps.model_dump(mode="json")} if few_steps else {}
