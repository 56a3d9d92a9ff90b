"""Trains the small models on which bench_sampling.py scores the samplers.

python tools/train_sampling_models.py FOLDER [NAME ...]    # needs the `bench` extra, and runs from a checkout

Each model has starting weights, an order of clips and noise of its own. Those of a family share a VAE and a cache.
A model that is in FOLDER already is not trained again.
"""

import argparse
from pathlib import Path

import check_wan
import numpy as np
import torch
from check_wan import command

from mindone_opensora.demo.clips import PROMPTS

# A name is a family and a seed. opensora-0 is the demo's own model.
STEPS = {"opensora-0": 1500, "opensora-1": 1500, "opensora-2": 1000, "wan-0": 2500, "wan-2": 1500}
WAN_LAYERS = 3


def train_opensora(folder: Path, seed: int, steps: int) -> None:
    demo, output = folder / "demo", folder / f"opensora-{seed}"
    if not (demo / "report.json").exists():
        command("demo", "--output_path", demo)
    if seed == 0:
        command("convert", demo / "model", output)
        return
    run = demo / f"model-{seed}"
    options = f"--seed {seed} --train_steps {steps} --val_csv_path None --ckpt_save_steps None --log_interval 100"
    options += " --cpu_threads 1 --resume auto"
    command("train", "-c", demo / "model/config.yaml", *options.split(), "--output_path", run)
    command("convert", run, output)


def train_wan(folder: Path, seed: int, steps: int) -> None:
    shared = folder / "wan"
    if not (shared / "pipeline/model_index.json").exists():
        check_wan.make_pipeline(shared / "pipeline", np.random.default_rng(0), WAN_LAYERS)
    start = shared / f"start-{seed}"
    torch.manual_seed(seed)
    check_wan.new_transformer(WAN_LAYERS).save_pretrained(start)
    check_wan.shorten_text(start)
    options = f"--seed {seed} --train_steps {steps} --start_learning_rate 3e-3 --cpu_threads 1"
    check_wan.train(shared, f"model-{seed}", PROMPTS, f"{options} --pretrained_model_path {start}")
    command("convert", shared / f"model-{seed}", folder / f"wan-{seed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(STEPS), help=f"By default all: {', '.join(STEPS)}.")
    options = parser.parse_args()
    if unknown := set(options.names) - STEPS.keys():
        parser.error(f"{min(unknown)} is none of {', '.join(STEPS)}.")
    for name in options.names:
        family, seed = name.split("-")
        if not (options.folder / name).exists():
            train = train_wan if family == "wan" else train_opensora
            train(options.folder.resolve(), int(seed), STEPS[name])


if __name__ == "__main__":
    main()
