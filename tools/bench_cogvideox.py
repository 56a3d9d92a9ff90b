"""CogVideoX's memory in the Ascend dry run, and its training step on the CPU beside diffusers'.

python tools/bench_cogvideox.py memory [CONFIG[:option=value] ...]   # all configs by default; also :cards=N
python tools/bench_cogvideox.py step                                 # needs the `bench` extra
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

os.environ.setdefault("GLOG_v", "3")

from mindone_opensora.backend import device, onednn
from mindone_opensora.commands.dry_run import dry_run, synthetic_batch
from mindone_opensora.commands.recipes import open_recipe
from mindone_opensora.commands.train import build_steps
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.config.load import Layer, read_layers, resolve
from mindone_opensora.families.cogvideox.options import CogVideoXTrainConfig
from mindone_opensora.modeling import loading
from mindone_opensora.parallel.topology import Topology
from mindone_opensora.planning.memory import Setup

CONFIGS = Path(__file__).parents[1] / "configs" / "cogvideox"
CARDS, DEPTHS, ROUNDS = 8, (2, 3), 5


def sizes_only(name: str, **changes: object) -> CogVideoXTrainConfig:
    encoders = {"vae_checkpoint": "random:full", "t5_model_name_or_path": "random:xxl"}
    settings = {"preset": name.rpartition("-")[0], **encoders, **changes}
    return resolve(CogVideoXTrainConfig, [*read_layers(CONFIGS / f"{name}.yaml"), Layer("bench", settings)])


def shape_of(config: CogVideoXTrainConfig) -> BatchShape:
    return BatchShape(1, config.data.num_frames, *config.data.image_size)


def memory(rows: list[str]) -> None:
    """Two depths, and the straight line through them at the full one."""
    for row in rows or sorted(path.stem for path in CONFIGS.glob("[0-9]*.yaml")):
        name, *options = row.split(":")
        changes = dict(option.split("=") for option in options)
        cards = int(changes.pop("cards", CARDS))
        full = sizes_only(name, **changes)
        recipe, shapes = open_recipe(full), [shape_of(full)]
        configs = [sizes_only(name, transformer={"num_layers": depth}, **changes) for depth in DEPTHS]
        peaks = [dry_run(config, shapes, cards).peak_gib for config in configs]
        line = np.polyval(np.polyfit(DEPTHS, peaks, 1), recipe.model.architecture.num_layers)
        planned = recipe.memory(shapes).peak_gib(shapes[0], Setup.of(full, cards))
        print(f"{row}: {peaks[0]:.2f} and {peaks[1]:.2f} GiB, so {line:.1f}; plan says {planned:.1f}", flush=True)


def step() -> None:
    """One block of the 2b model on 9 frames of 256 x 256, with clipping and AdamW; the best of alternating rounds."""
    import diffusers
    import torch

    onednn.favour_products()
    small = {"transformer": {"num_layers": 1}, "train_resolution": "9x256x256", "use_recompute": False, "dtype": "fp32"}
    config = sizes_only("2b-sft", zero_stage=0, **small)
    device.start(config.runtime)
    recipe, shape = open_recipe(config), shape_of(config)
    (ours,) = build_steps(config, recipe, [shape], Topology(), None).values()
    inputs = recipe.prepare(synthetic_batch(recipe, shape, with_vae=False), np.random.default_rng(0))
    theirs = diffusers.CogVideoXTransformer3DModel.from_config(loading.describe_architecture(recipe.model.architecture))
    start = ours.objective.start
    theirs.load_state_dict({name: torch.from_numpy(start.read(name)) for name in start.shapes})
    optimizer = torch.optim.AdamW(theirs.parameters(), 1e-5, fused=True)
    clean, noise = (torch.from_numpy(inputs[name]).transpose(1, 2) for name in ("latents", "noise"))
    left = float(recipe.model.schedule.alphas[inputs["timestep"][0]])

    def our_step() -> float:
        ours.accumulate(inputs)
        return ours.update(1e-5).losses[0]

    def their_step() -> float:
        noisy = left**0.5 * clean + (1 - left) ** 0.5 * noise
        velocity = theirs(noisy, torch.from_numpy(inputs["text"]), torch.from_numpy(inputs["timestep"])).sample
        loss = (left**0.5 * noisy - (1 - left) ** 0.5 * velocity - clean).square().mean() / (1 - left)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1)
        optimizer.step()
        return loss.item()

    print(f"First losses: {our_step():.5f} and {their_step():.5f}")
    seconds = np.empty((ROUNDS, 2))
    for row, column in np.ndindex(seconds.shape):
        started = time.perf_counter()
        (our_step, their_step)[column]()
        seconds[row, column] = time.perf_counter() - started
    print("{:.2f} s, against {:.2f} s for diffusers".format(*seconds.min(0)))


if __name__ == "__main__":
    if sys.argv[1:] == ["step"]:
        step()
    elif sys.argv[1:2] == ["memory"]:
        memory(sys.argv[2:])
    else:
        sys.exit(__doc__)
