"""The 14B's workloads of `bench`."""

from mindone_opensora.config.benchmarks import Benchmark
from mindone_opensora.config.buckets import BatchShape

_CONFIG, _480P, _720P = "wan/2.1-t2v-14b-lora", BatchShape(1, 81, 480, 832), BatchShape(1, 81, 720, 1280)
_ONE_CARD = {"sequence_parallel_shards": 1, "zero_stage": 0}
_ONE_SIZE = _ONE_CARD | {"image_size": _480P[2:], "num_frames": _480P.frames}
_SMALL_CARD = {"max_device_memory": "27GB", "offload_parameters": True, "offload_activations": True}
_ONE_PASS = {"sampling_steps": 1, "guidance_scale": 1}
_SHORTCUTS = {"int8": True, "sparsity": 0.64}
_DISTILLED = {"sigmas": "lightx2v", "sampling_steps": 4, "guidance_scale": 1, "use_vae_decode": True}

BENCHMARKS = {
    "wan-pass": Benchmark(_CONFIG, _720P, 1, _ONE_CARD, _ONE_PASS),
    "wan-pass-fastest": Benchmark(_CONFIG, _720P, 1, _ONE_CARD, _ONE_PASS | _SHORTCUTS | {"dense_share": 0}),
    "wan-video": Benchmark(_CONFIG, _720P, 8, {}, _DISTILLED),
    "wan-video-fastest": Benchmark(_CONFIG, _720P, 8, {}, _DISTILLED | _SHORTCUTS),
    "wan-lora": Benchmark(_CONFIG, _720P, 8),
    "wan-lora-480p": Benchmark(_CONFIG, _480P, 8),
    "wan-lora-32gb": Benchmark(_CONFIG, _480P, 1, _ONE_SIZE | _SMALL_CARD),
    "wan-lora-unlimited": Benchmark(
        _CONFIG, _480P, 1, _ONE_SIZE | {"max_device_memory": "1000GB", "use_recompute": "auto"}
    ),
}
