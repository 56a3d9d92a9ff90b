"""Where a denoiser's training starts: new weights, given ones, a checkpoint, or a frozen model under a LoRA."""

from functools import cached_property
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.diffusion import StartConfig
from mindone_opensora.modeling import loading
from mindone_opensora.modeling.loading import AnyArchitecture
from mindone_opensora.weights import lora
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import absolute_source
from mindone_opensora.weights.identify import named_class
from mindone_opensora.weights.lora import frozen_base
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.run import RECORD, Checkpoint
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights


class Start:
    """`resumed` is the `resumed_config` of a checkpoint that will supply the trained weights."""

    def __init__(self, config: StartConfig, adapts: bool, resumed: Fields | None, side: str = "high") -> None:
        """If the run trains two experts, this is the start of one `side`."""
        if resumed and adapts != (named_class(resumed) == lora.LORA):
            raise UserError("A run cannot change between LoRA and full training.", "Start a new run from its weights.")
        self.is_paired = config.side() == "both"
        if self.is_paired and resumed and "expert" not in resumed:
            raise UserError("A run cannot change from one expert to both.", "Continue its LoRA with initial_lora_path.")
        self.config = config.of_expert(side) if self.is_paired else config
        self.adapts, self.resumed, self.side = adapts, resumed, self.config.side()
        self._one_of_two = side if self.is_paired else None
        self.resumes_whole_model = bool(resumed) and not adapts

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """That of a LoRA which is resumed."""
        assert self.resumed
        return Checkpoint(Path(self.resumed["checkpoint"]), self.resumed.get("expert"))

    @cached_property
    def weights(self) -> Weights | None:
        """The weights to train, or to adapt."""
        if self.resumes_whole_model:
            return None
        if self.resumed:
            return frozen_base.base_of_run(self.checkpoint, self.config)
        if not (path := self.config.source()):
            return None
        if not self.adapts:
            return open_model(path)
        base = open_weights(path)
        if lora.is_adapter(base):
            raise UserError(
                f"{path} is a LoRA, and a new one needs a whole model to stand on.",
                "Name its model here, and continue it with initial_lora_path or merge it with base_lora_path.",
            )
        return base

    def record(self) -> Fields:
        """Return how `evaluate` finds these weights again, and knows them. A run is named by its checkpoint."""
        if not self.weights:
            return {"source": None}
        source, folder = str(self.config.source()), self.weights.files[-1].parent  # a merged LoRA's files come last
        pinned = str(folder) if (folder / RECORD).is_file() else source
        return {"source": absolute_source(pinned), "sampled_digest": lora.sampled_digest(self.weights)}

    def keep_base(self, output: Path) -> None:
        if self.adapts and self.weights:
            frozen_base.keep(self.weights, output, self._one_of_two)

    def use_kept_base(self, output: Path) -> None:
        if self.adapts and self.weights:
            self.weights = frozen_base.as_kept(self.weights, output, self._one_of_two)

    def architecture(self, config_class: type[AnyArchitecture]) -> AnyArchitecture | None:
        """Return that of the checkpoint or of the given weights, or None for a new model."""
        if self.resumed and not self.adapts:
            return loading.parse_architecture(config_class, self.resumed, "The checkpoint")
        return loading.architecture_of(self.weights, config_class) if self.weights else None
