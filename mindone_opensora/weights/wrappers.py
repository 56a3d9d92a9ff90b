"""The parts that DDP, torch.compile, FSDP, PEFT and trainers' own classes add to a network's names."""

import re

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.lazy import Tensors, renamed

# These can wrap single blocks, so they stand anywhere in a name.
INNER = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
OUTER = ("module", "model", "base_model", "diffusion_model", "transformer", "pipe", "dit", "unet", "net")
BASE_LAYER = ".base_layer."  # what PEFT calls a layer under its adapter
_INNER = re.compile(rf"(?<![^.])(?:{'|'.join(INNER)})\.")


def without_inner(name: str) -> str:
    return _INNER.sub("", name)


def unwrapped(tensors: Tensors, origin: str) -> Tensors:
    """Remove the wrappers' names. Outer ones are ordinary words, so they go only if a known network is left."""
    if any(BASE_LAYER in name for name in tensors):
        raise UserError(
            f"{origin} holds a model with PEFT's adapters still attached.",
            "Save it after merge_and_unload(), or give the plain model and the LoRA's own file as lora_path.",
        )
    plain = bare = renamed(tensors, without_inner, origin)
    while len(first := {name.partition(".")[0] for name in bare}) == 1 and first <= set(OUTER):
        bare = {name.partition(".")[2]: tensor for name, tensor in bare.items()}
    return bare if recognise(bare) else plain
