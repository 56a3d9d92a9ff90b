"""A formula for the time of a denoiser's step on a card. It follows `card_model`, and needs no dry run."""

from dataclasses import dataclass
from typing import NamedTuple

from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.modeling.diffusion import Activations, DiffusionModel, Work
from mindone_opensora.planning.card_model import BACKWARD_ATTENTION, CardModel
from mindone_opensora.planning.setup import EVERYTHING, Passes, Setup

DYNAMIC_TRAFFIC = (16, 39)  # more activations moved by a block, forward and backward, since less is fused
UPDATE_BYTES = 52  # moved for each trained value, from packing its gradient to assigning its weight
EXCHANGES = 4  # of one activation each, in a pass through an attention whose sample several ranks share


class Link(NamedTuple):
    """A batch's seconds on the link between the host and a card."""

    busy: float
    waited: float  # by the card


def _attention_seconds(held: Activations, keys: float, card: CardModel) -> float:
    return card.attention(held.tokens * held.width / held.work.head_size * keys, held.work.head_size)


def kept_sizes(work: Work) -> dict[str, float]:
    """In activations, for an average block. For each head of a token, attention also keeps 64 bytes of statistics."""
    return {"attention": work.long_attentions * (1 + 32 / work.head_size), "feed_forward": 1}


def offloaded_bytes(held: Activations, block_bytes: int, setup: Setup) -> tuple[float, float]:
    """Return a rank's weights on the host, and its activations."""
    by_block = 2 * held.tokens * held.width * (1 + setup.kept.attention * kept_sizes(held.work)["attention"])
    return setup.offload_parameters * block_bytes / setup.parts_from(
        3
    ), setup.offload_activations * held.blocks * by_block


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
    block_bytes: int = 0  # of the weights in the blocks of a LoRA's model
    int8_share: float = 0  # of those weights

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
        forward = products * (1 - self.int8_share + self.int8_share / self.card.int8_speedup) + attention + rest
        backward = products * (1 if self.lora.lora_rank else 2) + attention * BACKWARD_ATTENTION
        backward += self._traffic(held, 1, shards, self.dynamic)
        spared = spared_seconds(held, self.card)
        again = forward - held.blocks * sum(spared[name] * getattr(kept, name) for name in spared)
        sharding = self.card.collective(4 * self.trained, setup.parts_from(2))
        in_int8 = self.block_bytes * self.int8_share / (2 - self.int8_share)
        gathering = self.card.collective(2 * self.weights - in_int8, setup.parts_from(3))
        sharding += (2 - kept.whole) * gathering
        both_ways = forward + backward + (1 - kept.whole) * again + sharding
        plain = forward + gathering
        passes = self.passes.with_gradient * both_ways + self.passes.forward * plain
        return passes + self._encoders(shape, shards) + self.link(shape, setup).waited

    def link(self, shape: BatchShape, setup: Setup) -> Link:
        """A block's tensors travel while another block runs. The backward pass takes about three forward ones."""
        shards = setup.sequence_parallel_shards
        held, forward = (
            self.model.activations(shape, shards, self.lora),
            sum(self._forward(shape, shards, self.dynamic)),
        )
        weights, activations = (size / self.card.host_bytes for size in offloaded_bytes(held, self.block_bytes, setup))
        both = weights + activations
        passes = (
            (self.passes.with_gradient, both, forward),
            (self.passes.with_gradient, both, 3 * forward),
            (self.passes.forward, weights, forward),
        )
        return Link(
            busy=sum(count * copying for count, copying, _ in passes),
            waited=sum(count * (max(copying - work, 0) + copying / held.blocks) for count, copying, work in passes),
        )

    def update_seconds(self, setup: Setup) -> float:
        """The host's own work, with offload_optimizer, is not counted."""
        seconds = UPDATE_BYTES * self.trained / setup.parts_from(1) / self.card.vector_bytes
        by_value = (8, 6, 2, 0)[setup.zero_stage]  # all-reduce; scatter and gather; gather; nothing
        group = setup.cards // setup.copies
        seconds += self.card.collective(6 * self.trained / group, setup.copies, apart=group)  # scatter and gather
        return seconds + self.card.collective(by_value * self.trained, group) * bool(by_value)

    def step_seconds(self, shape: BatchShape, setup: Setup, batches: int) -> float:
        return batches * self.batch_seconds(shape, setup) + self.update_seconds(setup)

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
