"""Refuses a video that cannot fit, before any work is spent on it."""

import math

from mindone_opensora.backend import card, device
from mindone_opensora.base.host import GIB, host_memory, require_memory
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.modeling.diffusion import DiffusionModel, SampleSettings

_LEAST_ACTIVATIONS = 5  # a block's input, and the queries, keys, values and result of its attention
_BYTES_OF_A_VALUE = 5  # a decoded clip is on the host in fp32 and in uint8


def require_room(model: DiffusionModel, settings: SampleSettings, config: SampleConfig, videos: int, kept: int) -> None:
    """`videos` are asked for, and `kept` of them stay in memory."""
    batch, size = min(config.sampling.batch_size, videos), "x".join(map(str, settings[:3]))
    halves = 2 if settings.is_guided and not config.parallel.split_guidance else 1
    held = model.activations(
        BatchShape(batch * halves, *settings[:3]), config.parallel.sequence_parallel_shards, LoraConfig()
    )
    activations = _LEAST_ACTIVATIONS * held.tokens * held.width
    job, smaller = f"Denoising {batch} video(s) of {size}", "Lower the size, num_frames or batch_size"
    if device.current() == "CPU":
        require_memory(job, 4 * activations, host_memory(), "the host", f"{smaller}.")
    elif not device.is_simulated():
        remedy = f"{smaller}, or use more sequence_parallel_shards."
        require_memory(job, 2 * activations, card.memory_gib() * GIB, "the card", remedy)
    if config.sampling.use_vae_decode:
        values, loops = 3 * math.prod(settings[:3]), config.conditioning.loop
        needed = values * (_BYTES_OF_A_VALUE + (loops - 1) * batch + max(kept - 1, 0))
        job = f"Decoding {max(kept, 1)} video(s) of {loops} clip(s) of {size}"
        require_memory(job, needed, host_memory(), "the host", "Lower the size, num_frames, loop or num_samples.")
