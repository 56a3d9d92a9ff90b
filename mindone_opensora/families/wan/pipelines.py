"""Finds the parts and the settings of a Wan pipeline, in diffusers' layout or the original one."""

import logging
from functools import cached_property
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import read_json
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.pipeline import denoiser_sources, small_file

log = logging.getLogger(__name__)

_ORIGINAL_PARTS = {
    "text_encoder": "models_t5_umt5-xxl-enc-bf16.pth",
    "tokenizer": "google/umt5-xxl",
    "image_encoder": "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
}
_ORIGINAL_VAES = ("Wan2.1_VAE.pth", "Wan2.2_VAE.pth")
# What each solver here does, in the terms of diffusers' scheduler of the same name.
_SOLVERS: dict[str, tuple[str, str, Fields]] = {
    "UniPCMultistepScheduler": (
        "unipc",
        "flow_shift",
        {"solver_order": 2, "solver_type": "bh2", "use_flow_sigmas": True},
    ),
    "FlowMatchEulerDiscreteScheduler": ("euler", "shift", {"use_dynamic_shifting": False, "shift_terminal": None}),
}


class Folder:
    """A pipeline on the disk or the hub. Without a `path` it holds nothing."""

    def __init__(self, path: str | None) -> None:
        self.path = path or ""

    def file(self, name: str) -> Path | None:
        return small_file(self.path, name) if self.path else None

    def settings(self, name: str) -> Fields:
        return read_json(path) if (path := self.file(name)) else {}

    @cached_property
    def is_original(self) -> bool:
        sources = denoiser_sources(self.path) if self.path else []
        return bool(sources) and sources[0] != f"{self.path.rstrip('/')}/transformer"

    @cached_property
    def index(self) -> Fields:
        return self.settings("model_index.json")

    def name_of(self, part: str) -> str:
        return _ORIGINAL_PARTS[part] if self.is_original else part

    def vae_name(self, has_new_vae: bool) -> str:
        if not self.is_original:
            return "vae"
        present = [name for name in _ORIGINAL_VAES if Path(self.path, name).expanduser().exists()]
        return present[0] if len(present) == 1 else _ORIGINAL_VAES[has_new_vae]

    def vocabulary(self) -> Path:
        folder = self.name_of("tokenizer")
        if found := self.file(f"{folder}/tokenizer.json") or self.file(f"{folder}/spiece.model"):
            return found
        raise UserError(f"{self.path} has no {folder}/tokenizer.json or spiece.model.", "Download the tokenizer too.")

    def solver(self) -> Fields:
        """Return the sampler and the shift that its scheduler names."""
        config = self.settings("scheduler/scheduler_config.json")
        if not config:
            return {}
        name = str(config.get("_class_name"))
        sampler, shift, assumed = _SOLVERS.get(
            name, ("unipc", "flow_shift", {"_class_name": "UniPCMultistepScheduler"})
        )
        for field, value in assumed.items():
            if config.get(field, value) != value:
                log.warning("The scheduler of %s has %s %s, and ours has %s.", self.path, field, config[field], value)
        return {"sampler": sampler, "flow_shift": config.get(shift, config.get("shift", 1.0))}
