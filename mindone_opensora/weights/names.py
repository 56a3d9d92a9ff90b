"""Tensor names and layouts of the old MindSpore port and of older diffusers releases, to PyTorch's and back."""

import re
from collections.abc import Collection, Iterable

from mindone_opensora.families.causal_vae.formats import is_causal_vae, without_loss
from mindone_opensora.families.cogvideox import formats as cogvideox
from mindone_opensora.weights.lazy import COMPUTED, Tensors, renamed

SPATIAL_PREFIX = "spatial_vae.module."
PATCH_KERNEL = "x_embedder.proj.weight"
NULL_CAPTION = "y_embedder.y_embedding"
_T5_TABLE, _T5_TIED_TABLE = "shared.weight", "encoder.embed_tokens.weight"

_WRAPPERS = re.compile(r"^(?:network\.|autoencoder\.|_backbone\.)+|(?<=\.)_backbone\.")
_TRAINER_SCALARS = {
    *("beta1_power", "beta2_power", "global_step", "learning_rate", "scale_sense", "updates"),
    *("epoch_num", "step_num", "cur_step", "loss_scale"),
}
_PORT_LEAVES = {"gamma": "weight", "beta": "bias", "embedding_table": "weight"}

_ATTENTION = "mid_block.attentions.0"
_VAE_HALF = re.compile(rf"((?:{re.escape(SPATIAL_PREFIX)})?(?:en|de)coder\.)(.+)")
_VAE_PROJECTION = re.compile(rf"coder\.{re.escape(_ATTENTION)}\.to_(?:q|k|v|out\.0)\.weight$")
_VAE_LEVEL = re.compile(r"coder\.(?:down|up)(?:_blocks)?\.(\d{1,2})\.")
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
_PORT_ATTENTION = {"norm": "group_norm", "q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}


def _vae_modules(names: Collection[str]) -> dict[str, str]:
    """The port's name to diffusers' for the modules in the per-frame VAE's encoder and decoder."""
    if cogvideox.recognise(names):  # its VAE has a `norm_out` of its own
        return {}
    levels = 1 + max((int(found[1]) for name in names if (found := _VAE_LEVEL.search(name))), default=-1)
    modules = {
        "mid.block_1": "mid_block.resnets.0",
        "mid.block_2": "mid_block.resnets.1",
        "norm_out": "conv_norm_out",
        **{f"mid.attn_1.{port}": f"{_ATTENTION}.{torch}" for port, torch in _PORT_ATTENTION.items()},
    }
    for level in range(levels):
        # The port numbers the decoder's levels by resolution, diffusers in the order in which they run.
        for way, port_level in (("down", level), ("up", levels - 1 - level)):
            modules[f"{way}.{port_level}.block"] = f"{way}_blocks.{level}.resnets"
            modules[f"{way}.{port_level}.{way}sample"] = f"{way}_blocks.{level}.{way}samplers.0"
    return modules


def _rename_vae_module(name: str, modules: dict[str, str], old_shortcut: str, new_shortcut: str) -> str:
    if found := _VAE_HALF.fullmatch(name):
        half, rest = found.groups()
        for old, new in modules.items():
            if rest.startswith(f"{old}."):
                return half + new + rest[len(old) :].replace(f".{old_shortcut}.", f".{new_shortcut}.")
    return name


def _is_t5(names: Iterable[str]) -> bool:
    return any(name.startswith("encoder.block.") for name in names)


def unused_t5_names(names: Collection[str]) -> set[str]:
    """The decoder, its head and the second name of the token table."""
    if not _is_t5(names):
        return set()
    unused = {name for name in names if name.startswith(("decoder.", "lm_head."))}
    return unused | {_T5_TIED_TABLE} if _T5_TABLE in names else unused


def has_port_leaves(names: Iterable[str]) -> bool:
    return any(name.rpartition(".")[2] in _PORT_LEAVES for name in names)


def unwrap_port(tensors: Tensors, ema: bool, origin: str) -> tuple[Tensors, bool | None]:
    """One network out of what the port's trainer saves, and whether it is the averaged one."""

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
    if kernel := tensors.get(PATCH_KERNEL):
        match kernel.shape:
            case (width, channels, rows, columns):
                tensors[PATCH_KERNEL] = kernel.reshaped((width, channels, 1, rows, columns))
            case (width, 16):  # linear patches; only the released latent and patch sizes can be told from this
                tensors[PATCH_KERNEL] = kernel.reshaped((width, 4, 1, 2, 2))
    return tensors


def to_current_layout(tensors: Tensors, origin: str) -> Tensors:
    """A VAE as diffusers names it today; T5 reduced to its encoder."""
    if is_causal_vae(tensors):
        return without_loss(tensors)
    if _is_t5(tensors):
        unused = unused_t5_names(tensors)
        return {_T5_TABLE if n == _T5_TIED_TABLE else n: t for n, t in tensors.items() if n not in unused}
    modules = _vae_modules(tensors) | {
        f"{_ATTENTION}.{old}": f"{_ATTENTION}.{new}" for old, new in _OLD_ATTENTION.items()
    }
    tensors = renamed(tensors, lambda name: _rename_vae_module(name, modules, "nin_shortcut", "conv_shortcut"), origin)
    return {
        name: tensor.reshaped(tensor.shape[:2])
        if _VAE_PROJECTION.search(name) and tensor.shape[2:] == (1, 1)
        else tensor
        for name, tensor in tensors.items()
    }


def with_tied_names(tensors: Tensors) -> Tensors:
    """A state dict lists T5's token table under both of its names."""
    return tensors | {_T5_TIED_TABLE: tensors[_T5_TABLE]} if _T5_TABLE in tensors else tensors


def to_port(tensors: Tensors) -> Tensors:
    """The names and layouts that the port's converters write."""
    if _is_t5(tensors):
        tables = re.compile(r"(^shared|embed_tokens|relative_attention_bias)\.weight$")
        return {tables.sub(r"\1.embedding_table", name): tensor for name, tensor in with_tied_names(tensors).items()}
    modules = {torch: port for port, torch in _vae_modules(tensors).items()}
    converted = {}
    for name, tensor in tensors.items():
        port_name = _rename_vae_module(name, modules, "conv_shortcut", "nin_shortcut")
        if "norm" in port_name:
            port_name = re.sub(r"\.bias$", ".beta", re.sub(r"\.weight$", ".gamma", port_name))
        converted[port_name] = tensor.reshaped((*tensor.shape, 1, 1)) if _VAE_PROJECTION.search(name) else tensor
    return converted
