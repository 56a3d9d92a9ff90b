"""How Open-Sora-Plan stores its CausalVAE."""

from collections.abc import Collection
from typing import Any

from mindone_opensora.weights.formats import MAX_BLOCKS, Format
from mindone_opensora.weights.store import Tensors


def _under(state: Any, prefix: str = "") -> dict[str, Any]:
    names = (name for name in state if isinstance(name, str)) if isinstance(state, dict) else ()
    bare = {name.removeprefix("module."): state[name] for name in names}
    return {name.removeprefix(prefix): tensor for name, tensor in bare.items() if name.startswith(prefix)}


class CausalVaeFormat(Format):
    """Most block types leave no trace in the shapes, so nothing is measured, and a config.json must tell."""

    name = "CausalVAEModel"
    network, runner = f"{__package__}.vae:CausalVAE", f"{__package__}.reconstruction:CausalReconstructor"
    file_names = ("checkpoint.ckpt",)  # of its release; a PyTorch file
    # v1.2's sizes. The network's own config class knows its block types.
    released = {
        "hidden_size": 128,
        "hidden_size_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "z_channels": 4,
        "embed_dim": 4,
    }
    limits = {"num_res_blocks": lambda count, _: count <= MAX_BLOCKS}

    def recognises(self, names: Collection[str]) -> bool:
        """Its other names are also those of a per-frame VAE in the layout of latent diffusion."""
        return any(name.endswith("coder.mid.attn_1.q.conv.weight") for name in names)

    def to_current_layout(self, tensors: Tensors, origin: str) -> Tensors:
        """Older checkpoints hold LPIPS and the discriminator among the model's tensors."""
        return {name: tensor for name, tensor in tensors.items() if "loss" not in name}

    def from_pickle(self, saved: object) -> object:
        if not isinstance(saved, dict):
            return saved
        match saved:
            case {"state_dict": {"gen_model": dict(model)}}:
                plain = _under(model)
            case {"ema_state_dict": dict(shadow)} if self.recognises(_under(shadow)):
                plain = _under(saved.get("state_dict"))
            case _:
                return saved
        averaged = _under(saved.get("ema_state_dict"))
        # A frozen encoder has no average.
        return {"state_dict": plain or None, "ema": averaged and plain | averaged}


def trained_discriminator(saved: Any) -> dict[str, Any]:
    match saved:
        case {"state_dict": {"dics_model": dict(loss)}}:  # upstream's spelling
            return _under(loss, "discriminator.")
    return {}
