"""Brings tensors to PyTorch's current names: from the old port, from older layouts, and out of trainers' wrappers."""

import re
from collections.abc import Iterable

from mindone_opensora.base.errors import UserError
from mindone_opensora.weights.formats import norms_as_in_mindspore
from mindone_opensora.weights.identify import recognise
from mindone_opensora.weights.store import COMPUTED, NULL_CAPTION, Tensors, renamed

_WRAPPERS = re.compile(r"^(?:network\.|autoencoder\.|_backbone\.)+|(?<=\.)_backbone\.")
_TRAINER_SCALARS = {
    *("beta1_power", "beta2_power", "global_step", "learning_rate", "scale_sense", "updates"),
    *("epoch_num", "step_num", "cur_step", "loss_scale"),
}
_PORT_LEAVES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}
# These can wrap single blocks, so they stand anywhere in a name.
INNER = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
OUTER = ("module", "model", "base_model", "diffusion_model", "transformer", "pipe", "dit", "unet", "net")
BASE_LAYER = ".base_layer."  # what PEFT calls a layer under its adapter
_INNER = re.compile(rf"(?<![^.])(?:{'|'.join(INNER)})\.")


def has_port_leaves(names: Iterable[str]) -> bool:
    return any(name.rpartition(".")[2] in _PORT_LEAVES for name in names)


def unwrap_port(tensors: Tensors, ema: bool, origin: str) -> tuple[Tensors, bool | None]:
    """Return one network out of what the port's trainer saves, and whether it is the averaged one."""

    def under(prefix: str, chosen: Tensors) -> Tensors:
        found = {name: tensor for name, tensor in chosen.items() if name.startswith(prefix)}
        return renamed(found, lambda name: _WRAPPERS.sub("", name.removeprefix(prefix)), origin)

    state = {name: tensor for name, tensor in tensors.items() if name not in _TRAINER_SCALARS}
    plain = under("", {n: t for n, t in state.items() if not n.startswith(("adam_m.", "adam_v.", "ema."))})
    averaged, trained = under("ema.", state), under("adam_m.", state)
    if not averaged or (plain and not ema):
        return plain, False if averaged or trained else None
    # Frozen tensors may have no average. Any other gap is damage, and is left for the check to report.
    frozen = {n: t for n, t in plain.items() if n in (*COMPUTED, NULL_CAPTION) or (trained and n not in trained)}
    return frozen | averaged, True


def from_port(tensors: Tensors, origin: str) -> Tensors:
    def rename(name: str) -> str:
        module, _, leaf = name.rpartition(".")
        return f"{module}.{_PORT_LEAVES[leaf]}" if module and leaf in _PORT_LEAVES else name

    tensors = renamed(tensors, rename, origin)
    return found.from_port(tensors) if (found := recognise(tensors)) else tensors


def to_current_layout(tensors: Tensors, origin: str) -> Tensors:
    return found.to_current_layout(tensors, origin) if (found := recognise(tensors)) else tensors


def to_port(tensors: Tensors) -> Tensors:
    return found.to_port(tensors) if (found := recognise(tensors)) else norms_as_in_mindspore(tensors)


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
