"""DeepSpeed's checkpoints. Up to ZeRO stage 2, one file in them holds the whole model."""

import logging
from pathlib import Path

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.weights.containers import read_file
from mindone_opensora.weights.store import Contents, Tensors

log = logging.getLogger(__name__)

_ENDING = "model_states.pt"
_GATHER = "Run the zero_to_fp32.py that DeepSpeed saves with its checkpoints, and name its output."


def is_states_file(path: Path) -> bool:
    return path.name.endswith((_ENDING, "optim_states.pt"))


def checkpoints_in(folder: Path) -> list[Path]:
    """The folder itself if it is one checkpoint, or else its subfolders that are."""
    files = list(folder.glob(f"*{_ENDING}")) or folder.glob(f"*/*{_ENDING}")
    return sorted({file.parent for file in files})


def model_file(folder: Path) -> Path | None:
    """Of several checkpoints, take the one that the file `latest` names."""
    if not (found := checkpoints_in(folder)):
        return None
    if (latest := folder / "latest").is_file() and found != [folder]:
        tag = latest.read_text(errors="replace").strip()
        if folder / tag not in found:
            names = listing([path.name for path in found])
            raise UserError(f"{latest} names {tag!r:.80}, which is no checkpoint there.", f"Name one of {names}.")
        found = [folder / tag]
    return max(found[0].glob(f"*{_ENDING}")) if len(found) == 1 else None


def read_states(path: Path) -> Contents:
    others = [file for file in path.parent.glob(f"*{_ENDING}") if file.name.startswith(("mp_rank_01", "layer_"))]
    if others or path.name.startswith(("zero_pp_rank", "bf16_zero_pp_rank")) or not path.name.endswith(_ENDING):
        raise UserError(f"{path} holds only one rank's share of a DeepSpeed checkpoint.", _GATHER)
    try:
        contents = read_file(path)
    except UserError as error:
        raise UserError(f"This DeepSpeed checkpoint cannot be read. {error.message}", _GATHER) from error
    log.info("Taking %s, in the type that it trained in. zero_to_fp32.py gives the fp32 master weights.", path)
    return contents


def refuse_placeholders(tensors: Tensors, origin: str) -> None:
    """ZeRO-3 leaves an empty tensor in the place of each one that it has split."""
    if empty := [name for name, tensor in tensors.items() if tensor.shape == (0,) and name.endswith(".weight")]:
        raise UserError(f"{origin} holds DeepSpeed ZeRO-3's empty placeholders for {listing(empty, 3)}.", _GATHER)
