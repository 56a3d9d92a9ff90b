"""The alphas of a LoRA's layers, from wherever its trainer put them."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError, listing
from mindone_opensora.base.files import read_json
from mindone_opensora.base.tensorfile import damaged
from mindone_opensora.weights.containers import STANDARD_NAMES, WEIGHT_SUFFIXES
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.lora.keys import PREFIX
from mindone_opensora.weights.store import Contents

log = logging.getLogger(__name__)

PEFT_STEM, PEFT_SETTINGS = "adapter_model", "adapter_config.json"
# PEFT's LoraConfig as JSON in the header. diffusers puts its prefix on every key, and finetrainers does not.
DIFFUSERS_SETTINGS, _FINETRAINERS_SETTINGS = "lora_adapter_metadata", "lora_config"
_ALPHA_NAMES = ("lora_alpha", "network_alpha", "alpha")
_UNSUPPORTED = ("use_dora", "lora_bias", "use_qalora", "layer_replication", "alora_invocation_tokens")
_CHANGES_THE_MODEL = ("pissa", "olora", "corda", "loftq")  # ways to initialise, after which the base is another


def _json_entry(header: Mapping[str, str], name: str, path: Path) -> Fields:
    try:
        stored = json.loads(header.get(name, "{}"))
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its {name} is not JSON") from error
    if not isinstance(stored, dict):
        raise damaged(path, f"its {name} is not a JSON object")
    return {key.removeprefix(PREFIX): value for key, value in stored.items()}


def _in_header(path: Path, contents: Contents) -> list[Fields]:
    header, keys = contents.header, contents.tensors
    places = [_json_entry(header, name, path) for name in (DIFFUSERS_SETTINGS, _FINETRAINERS_SETTINGS)]
    # Converters from kohya's names fold alpha into the matrices, and may keep the header that states it.
    kohyas = ("ss_network_alpha",) if any(".lora_down." in key for key in keys) else ()
    for name in (*_ALPHA_NAMES, *kohyas):
        with suppress(KeyError, ValueError):  # kohya writes "None" and "Dynamic" too
            places.append({"lora_alpha": float(header[name])})
    return places


def _beside(path: Path) -> list[Fields]:
    """A config in a folder of several LoRAs may describe another."""
    is_alone = sum(file.suffix in WEIGHT_SUFFIXES for file in path.parent.iterdir()) == 1
    is_standard = path.stem in (PEFT_STEM, "pytorch_lora_weights")
    applies = {PEFT_SETTINGS: is_standard or is_alone, "config.json": path.name in STANDARD_NAMES}
    return [read_json(path.with_name(name)) for name in applies if applies[name] and path.with_name(name).is_file()]


def _alpha_in(settings: Fields) -> Any:
    return next((settings[name] for name in _ALPHA_NAMES if settings.get(name) is not None), None)


def _refuse_other_methods(settings: Fields, path: Path) -> None:
    used = [name for name in _UNSUPPORTED if settings.get(name)]
    if str(settings.get("peft_type") or "LORA").upper().removeprefix("PEFTTYPE.") != "LORA":
        used.append(f"peft_type {settings['peft_type']}")
    if str(settings.get("init_lora_weights")).lower().startswith(_CHANGES_THE_MODEL):
        used.append(f"init_lora_weights {settings['init_lora_weights']}")
    if used:
        raise UserError(
            f"{path} uses {listing(used)}, which is not supported.", "Merge it in the trainer that made it."
        )


class StatedAlphas:
    """The header comes before a config beside the file."""

    def __init__(self, path: Path, contents: Contents) -> None:
        keys, note = contents.tensors, contents.note
        places = [*_in_header(path, contents), *_beside(path), *([note["config"]] if note else [])]
        for place in places:
            _refuse_other_methods(place, path)
        stated = [alpha for alpha in map(_alpha_in, places) if alpha is not None]
        if any(alpha != stated[0] for alpha in stated):
            log.warning("The alpha of %s is stated as %s; the first is taken.", path, listing(list(map(str, stated))))
        self.path, self._usual = path, stated[0] if stated else None
        settings = {name: value for place in reversed(places) for name, value in place.items()}
        self._is_rank_stabilised = bool(settings.get("use_rslora"))
        self._patterns = settings.get("alpha_pattern") or {}
        if not isinstance(self._patterns, dict):
            raise damaged(path, "its alpha_pattern is not a JSON object")
        self._unused = set(self._patterns)
        self._guessed = False
        # ComfyUI's files, ours among them, need no alpha: it is folded into the matrices.
        self._needs_none = bool(note) or all("diffusion_model." in key for key in keys)

    def _by_pattern(self, names: Sequence[str]) -> Any:
        """As in PEFT, a key is a regular expression for the end of a layer's name, and the first that fits counts."""
        try:
            fitting = [key for key in self._patterns if any(re.fullmatch(rf"(.*\.)?({key})", name) for name in names)]
        except re.error as error:
            raise damaged(self.path, f"a key of its alpha_pattern is no regular expression ({error})") from error
        self._unused.difference_update(fitting)
        return self._patterns[fitting[0]] if fitting else self._usual

    def alpha(self, names: Sequence[str], rank: int, own: float | None) -> float:
        """Return the number that, over the rank, scales the layer of these names. `own` is stored with the layer."""
        stated = self._by_pattern(names)
        if own is not None:
            return own
        if stated is None:
            self._guessed = True
        elif type(stated) not in (int, float) or not 0 < stated < math.inf:
            raise UserError(f"The alpha of {self.path} is {stated!r}.", "Export the LoRA again, with a number above 0.")
        alpha: float = stated or rank
        return alpha * math.sqrt(rank) if self._is_rank_stabilised else alpha

    @property
    def is_unknown(self) -> bool:
        return self._guessed and not self._needs_none

    def report(self) -> None:
        if self._unused:
            log.warning("In the alpha_pattern of %s, no layer fits %s.", self.path, listing(sorted(self._unused)))
        if self.is_unknown:
            log.warning(
                "%s does not record its alpha, so its rank is taken, as in diffusers. If it was trained with "
                "another, set lora_strength to alpha / rank.",
                self.path,
            )
