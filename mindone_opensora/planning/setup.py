"""The settings that decide what a step costs a card."""

from typing import NamedTuple

from mindone_opensora.config.schema import TrainConfig


class Kept(NamedTuple):
    """What the forward pass keeps, besides each block's input. Each is a share of the blocks that it applies to."""

    attention: float = 0  # the output of long attention, in the blocks that are recomputed
    feed_forward: float = 0  # its output, likewise
    whole: float = 0  # blocks that are not recomputed

    def describe(self) -> str:
        if self.whole == 1:
            return "no block is recomputed"
        outputs = (("attention's", self.attention), ("the feed-forward's", self.feed_forward))
        keeping = " and ".join(f"{name} output in {share:.0%}" for name, share in outputs if share)
        return f"{1 - self.whole:.0%} of the blocks are recomputed" + f", keeping {keeping} of them" * bool(keeping)


NOTHING, EVERYTHING = Kept(), Kept(whole=1)
_STREAMING = ("offload_parameters", "offload_activations")


class Setup(NamedTuple):
    cards: int
    zero_stage: int
    use_recompute: bool
    sequence_parallel_shards: int
    offload_optimizer: bool
    accumulates: bool = False
    kept: Kept = NOTHING  # with use_recompute
    # With either of these, a LoRA's blocks run one at a time, and all are recomputed:
    offload_parameters: bool = False
    offload_activations: bool = False
    zero_group_size: int | None = None

    @classmethod
    def of(cls, config: TrainConfig, cards: int) -> "Setup":
        parallel = config.parallel
        shards, recomputes = parallel.sequence_parallel_shards, bool(config.run.use_recompute)
        accumulates = config.optimizer.gradient_accumulation_steps > 1 or config.preserves
        setup = cls(cards, parallel.zero_stage, recomputes, shards, parallel.offload_optimizer, accumulates)
        setup = setup._replace(zero_group_size=parallel.zero_group_size)
        offloads = {name: getattr(parallel, name) for name in _STREAMING}
        return setup._replace(use_recompute=True, **offloads) if config.streams else setup

    @property
    def streams(self) -> bool:
        return self.offload_parameters or self.offload_activations

    def keeping(self, kept: Kept) -> "Setup":
        return self._replace(use_recompute=kept.whole < 1, kept=kept)

    def options(self, can_stream: bool) -> dict[str, int | bool]:
        left_out = ["cards", "accumulates", "kept", "zero_group_size", *(() if can_stream else _STREAMING)]
        return {name: value for name, value in self._asdict().items() if name not in left_out}

    def parts_from(self, stage: int) -> int:
        """Count the cards that share what ZeRO splits from this stage on."""
        if self.zero_stage < stage:
            return 1
        return min(self.zero_group_size or self.cards, self.cards) if stage >= 2 else self.cards

    @property
    def copies(self) -> int:
        """Count the groups that sum their gradients only once per update."""
        return self.cards // self.parts_from(2) if self.zero_stage >= 2 else 1


class Passes(NamedTuple):
    """What an average batch takes of the denoiser."""

    with_gradient: float = 1
    forward: float = 0  # besides those
    adapter_sets: int = 1  # that it carries, each with an optimizer
