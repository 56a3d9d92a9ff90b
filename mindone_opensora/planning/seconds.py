"""A formula for the time of a denoiser's step on a card. It follows `card_model`, and needs no dry run."""

from dataclasses import dataclass

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.modeling.diffusion import Activations, DiffusionModel
from mindone_opensora.planning.card_model import BACKWARD_ATTENTION, CardModel
from mindone_opensora.planning.setup import EVERYTHING, Passes, Setup

DYNAMIC_TRAFFIC = (16, 39)  # more activations moved by a block, forward and backward, since less is fused
UPDATE_BYTES = 52  # moved for each trained value, from packing its gradient to assigning its weight
EXCHANGES = 4  # of one activation each, in a pass through an attention whose sample several ranks share


def _attention_seconds(held: Activations, keys: float, card: CardModel) -> float:
    return card.attention(held.tokens * held.width / held.work.head_size * keys, held.work.head_size)


def spared_seconds(held: Activations, card: CardModel) -> dict[str, float]:
    """Return what keeping each output saves an average block, under the names of `Kept`."""
    return {
        "attention": _attention_seconds(held, held.work.long_keys, card),
        "feed_forward": 2 * held.tokens * held.width * held.work.gated_hidden / card.product_flops,
    }


@dataclass(frozen=True)
class DenoiserTime:
    """Captions are taken to have the greatest length. Collectives are added, although some overlap other work."""

    model: DiffusionModel
    lora: LoraConfig
    weights: int  # values of the denoiser, without adapters
    text_weights: int  # of the text encoder, if it runs
    trained: int
    card: CardModel
    dynamic: bool
    encodes_clips: bool
    encodes_texts: bool
    passes: Passes = Passes()  # noqa: RUF009

    def _forward(self, shape: BatchShape, shards: int, dynamic: bool) -> tuple[float, float, float]:
        """Return the seconds of the blocks' products, of their attention, and of all else."""
        held, card = self.model.activations(shape, shards, self.lora), self.card
        flops = self.model.flops(shape, self.model.architecture.model_max_length) / 3 / shards
        products = max(flops - 4 * held.blocks * held.tokens * held.width * held.work.keys, 0) / card.product_flops
        attention = held.blocks * _attention_seconds(held, held.work.keys, card)
        return products, attention, self._traffic(held, 0, shards, dynamic)

    def _traffic(self, held: Activations, backward: int, shards: int, dynamic: bool) -> float:
        one, count = 2 * held.tokens * held.width, held.work.traffic[backward] + dynamic * DYNAMIC_TRAFFIC[backward]
        # Attention within frames exchanges only its input and its output.
        exchanges = EXCHANGES if held.work.keeps_attention else 2 * held.work.long_attentions
        return held.blocks * (one * count / self.card.vector_bytes + exchanges * self.card.collective(one, shards))

    def batch_seconds(self, shape: BatchShape, setup: Setup) -> float:
        """Estimate one batch's forward and backward pass, with the encoders that it needs."""
        shards = setup.sequence_parallel_shards
        held, kept = self.model.activations(shape, shards, self.lora), setup.kept if setup.use_recompute else EVERYTHING
        products, attention, rest = self._forward(shape, shards, self.dynamic)
        backward = products * (1 if self.lora.lora_rank else 2) + attention * BACKWARD_ATTENTION
        backward += self._traffic(held, 1, shards, self.dynamic)
        spared = spared_seconds(held, self.card)
        again = products + attention + rest - held.blocks * sum(spared[name] * getattr(kept, name) for name in spared)
        sharding = self.card.collective(4 * self.trained, setup.parts_from(2))
        sharding += (2 - kept.whole) * self.card.collective(2 * self.weights, setup.parts_from(3))
        both_ways = products + attention + rest + backward + (1 - kept.whole) * again + sharding
        plain = products + attention + rest + self.card.collective(2 * self.weights, setup.parts_from(3))
        return self.passes.with_gradient * both_ways + self.passes.forward * plain + self._encoders(shape, shards)

    def update_seconds(self, setup: Setup) -> float:
        """The host's own work, with offload_optimizer, is not counted."""
        seconds = UPDATE_BYTES * self.trained / setup.parts_from(1) / self.card.vector_bytes
        by_value = (8, 6, 2, 0)[setup.zero_stage]  # all-reduce; scatter and gather; gather; nothing
        return seconds + self.card.collective(by_value * self.trained, setup.cards) * bool(by_value)

    def sampling_seconds(self, shape: BatchShape) -> float:
        """Estimate one step of denoising one video on one card, with both halves of guidance."""
        return sum(self._forward(shape._replace(samples=2), 1, dynamic=False))

    def _encoders(self, shape: BatchShape, shards: int) -> float:
        seconds = 0.0
        if self.encodes_clips:
            flops, moved = self.model.vae.encoding_work(shape)
            seconds += (flops / self.card.product_flops + moved / self.card.vector_bytes) / shards
        if self.encodes_texts:
            flops = 2 * self.text_weights * shape.samples * self.model.architecture.model_max_length
            seconds += (
                flops
                / self.card.product_flops
                * (self.card.fp32_slowdown if self.model.text.precision == "fp32" else 1)
            )
        return seconds
