"""Checks the estimate of time against published steps on Atlas 800T A2 cards, and fits its two free constants.

python tools/check_estimate.py

Our kernels stand in for the published programs', without the fast kernels and at the published jit_level. Each row
takes the dry run at two depths, and the straight line through them gives the full one. STDiT3 is bound by its vector
kernels, and the old port's move far more than ours, so its rows take their bytes from a dry run of the old port.
"""

import os
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend.dryrun import Launch
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.config.benchmarks import sizes_only
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.planning.card_model import CardModel, is_vector, seconds_by_kind

DEPTHS = (1, 2)
SAMPLED_STEPS = 2  # in a dry run
STDIT = {"pretrained_model_path": None, "vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl"}


class Published(NamedTuple):
    work: str
    seconds: float
    config: str
    size: tuple[int, int, int]
    depth: int
    cards: int  # 0 for sampling, on as many as share a sample
    settings: dict[str, object]
    is_fitted: bool = False
    with_vae: bool = False
    vector_gib: float = 0  # that the published program's vector kernels move in one level of its depth, if known


# CogVideoX was published at 77 frames, which our options refuse. 73 give the same tokens.
_OPENSORA, _COGVIDEOX = "opensora-v1-2/720x1280x51", "cogvideox/1.5-t2v-sft"
_WAN = "wan/2.1-t2v-14b-lora"  # Wan 2.2's 14B experts have the same blocks
_ALONE: dict[str, object] = {"sequence_parallel_shards": 1}
_SPLIT: dict[str, object] = {"sequence_parallel_shards": 8}
ROWS = (
    Published("STDiT3 sampling, 51 frames", 4.83, _OPENSORA, (51, 720, 1280), 28, 0, STDIT, True, vector_gib=72.65),
    Published("CogVideoX 1.5 training", 39.23, _COGVIDEOX, (73, 768, 1360), 42, 8, {"zero_stage": 3}, True),
    Published("STDiT3 sampling, 102 frames", 8.81, _OPENSORA, (102, 720, 1280), 28, 0, STDIT, vector_gib=145.04),
    Published(
        "STDiT3 training with the VAE",
        11.24,
        _OPENSORA,
        (51, 720, 1280),
        28,
        8,
        STDIT,
        with_vae=True,
        vector_gib=104.22,
    ),
    Published(
        "CogVideoX 1.5 training, split over 8 cards",
        *(5.16, _COGVIDEOX, (73, 768, 1360), 42, 8, {"zero_stage": 3, "sequence_parallel_shards": 8}),
    ),
    Published("Wan 1.3B LoRA", 8 / 0.954, "wan/2.1-t2v-1.3b-lora", (81, 480, 832), 30, 8, {}),
    Published("Wan 14B sampling, a fiftieth of a video", 4140 / 50, _WAN, (81, 720, 1280), 40, 0, _ALONE),
    Published("Wan 14B sampling at 480p, likewise", 860 / 50, _WAN, (81, 480, 832), 40, 0, _ALONE),
    Published("Wan 2.2 from an image on 8 cards, a fortieth", 418 / 40, _WAN, (81, 720, 1280), 40, 0, _SPLIT),
    Published(
        "Wan 14B LoRA", 8 / 0.179, _WAN, (81, 480, 832), 40, 8, _ALONE | {"zero_stage": 3, "use_recompute": "full"}
    ),
)


def shards_of(row: Published) -> int:
    return int(str(row.settings.get("sequence_parallel_shards", 1)))


def kernels_of(row: Published, depth: int) -> list[Launch]:
    depths = {"depth": depth} if row.config == _OPENSORA else {"transformer": {"num_layers": depth}}
    size = {"num_frames": row.size[0], "image_size": row.size[1:]}
    runtime = {"fast_kernels": False, "jit_level": "O1" if row.cards else "O0", "dynamic_shapes": False}
    config = sizes_only(row.config, **depths, **size, **runtime, **row.settings)
    shapes, sampling = [BatchShape(1, *row.size)], None if row.cards else {}
    return dry_run(config, shapes, row.cards or shards_of(row), row.with_vae, sampling, trace=True).launches


def estimate(row: Published, kernels: list[list[Launch]], card: CardModel) -> float:
    group = (row.cards or shards_of(row), shards_of(row))
    one, two = (seconds_by_kind(launches, card, *group) for launches in kernels)
    steps = 1 if row.cards else SAMPLED_STEPS
    level = {kind: (seconds - one.get(kind, 0)) / steps for kind, seconds in two.items()}
    around_the_blocks = sum(one.values()) / steps - sum(level.values())
    if row.vector_gib:
        level = {kind: seconds for kind, seconds in level.items() if not is_vector(kind)}
        level["theirs"] = row.vector_gib * 2**30 / card.vector_bytes
    return around_the_blocks + row.depth * sum(level.values())


def with_factors(factors: np.ndarray) -> CardModel:
    return CardModel(vector_bytes=factors[0] * 1.6 * 2**40, score_seconds=factors[1] * 1e-12)


def report(traces: list[list[list[Launch]]]) -> None:
    def errors(factors: np.ndarray) -> list[float]:
        fitted = [(row, kernels) for row, kernels in zip(ROWS, traces, strict=True) if row.is_fitted]
        return [estimate(row, kernels, with_factors(factors)) / row.seconds - 1 for row, kernels in fitted]

    factors = least_squares(errors, [0.5, 1.0], bounds=(0.01, 10)).x
    print(f"The fit gives {factors[0]:.3f} of the bandwidth, and {factors[1]:.3f} ps for a score.")
    for row, kernels in zip(ROWS, traces, strict=True):
        seconds, use = estimate(row, kernels, CardModel()), "fitted" if row.is_fitted else "held out"
        error = seconds / row.seconds - 1
        print(f"{row.work} ({use}): {row.seconds:.2f} s published, {seconds:.2f} estimated, {error:+.0%}")


if __name__ == "__main__":
    report([[kernels_of(row, depth) for depth in DEPTHS] for row in ROWS])
