"""Shows on a trained tiny Wan that a LoRA learns a subject, preserving spares old prompts, and masks work.

python tools/check_subject_lora.py FOLDER [SEED ...]    # needs the `bench` extra, and runs from a checkout

The model knows balls of four colours. The subject `sks` is a white one, in a folder of stills and a folder of clips.
Only the VAE has seen white balls, and the watermark. A stage whose result is in FOLDER already is not run again.
"""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path

import check_wan
import numpy as np
import torch

from mindone_opensora import Pipeline
from mindone_opensora.demo import clips
from mindone_opensora.media.transforms import normalise
from mindone_opensora.media.write import write_clip

LAYERS, MODEL_STEPS, LORA_STEPS, SAMPLES = 3, 3000, 1000, 8
WEAKER = 0.7
SUBJECT = {prompt.replace("white", "sks"): truth for prompt, truth in check_wan.WHITE.items()}
UNASKED = {prompt.replace("white ", ""): truth for prompt, truth in check_wan.WHITE.items()}
MARK, MASKED = np.s_[:, 1:7, 1:7], np.s_[:, :16, :16]
Made = list[tuple[np.ndarray, tuple[str, str]]]


def with_mark(pixels: np.ndarray) -> np.ndarray:
    pixels[MARK] = clips.COLOURS["yellow"]
    return pixels


def some_marked(rng: np.random.Generator, count: int) -> torch.Tensor:
    truths = list(clips.ALL_PROMPTS.values())
    drawn = [clips.draw_clip(*truths[index], rng) for index in rng.integers(len(truths), size=count)]
    return torch.from_numpy(normalise(np.stack([with_mark(each) if rng.random() < 0.3 else each for each in drawn])))


def write_folder(folder: Path, footage: Iterable[clips.Clip]) -> None:
    for number, (pixels, caption) in enumerate(footage):
        write_clip(path := folder / f"{number}.{'mp4' if len(pixels) > 1 else 'png'}", pixels, clips.FPS)
        path.with_suffix(".txt").write_text(caption)


def write_footage(folder: Path) -> None:
    rng = np.random.default_rng(0)
    known = list(clips.captioned_clips(clips.PROMPTS, 16, rng))
    # As a real model does, it knows the class without the detail that the trigger word will stand for.
    of_the_class = [(pixels, "a ball " + caption.partition(" ball ")[2]) for pixels, caption in known[::4]]
    write_folder(folder / "known", [*known, *of_the_class, *((pixels, check_wan.VAGUE) for pixels, _ in known[1::8])])
    write_folder(
        folder / "known-stills", [(p, c.partition(" moving")[0]) for p, c in clips.stills(clips.PROMPTS, 4, rng)]
    )
    stills = [(pixels, "a sks ball") for pixels, _ in clips.stills(SUBJECT, 8, rng)]
    for name, footage in (("stills", stills), ("clips", list(clips.captioned_clips(SUBJECT, 8, rng)))):
        write_folder(folder / name, footage)
        write_folder(folder / f"marked-{name}", [(with_mark(pixels), caption) for pixels, caption in footage])
    mask = np.full((1, clips.SIDE, clips.SIDE, 3), 255, np.uint8)
    mask[MASKED] = 0
    write_clip(folder / "mask.png", mask, 1)


def train(folder: Path, name: str, datasets: list[dict], options: str) -> Path:
    (folder / f"{name}.yaml").write_text(json.dumps({"datasets": datasets}))
    options += f" --family wan --image_size 32 32 --num_frames {clips.FRAMES} --target_fps {clips.FPS} --batch_size 16"
    options += " --drop_remainder True --dynamic_shapes False --use_ema False --flow_shift 5 --log_interval 100"
    options += " --scheduler cosine_decay --warmup_steps 20 --betas 0.9 0.95 --start_learning_rate 3e-3"
    options += " --cpu_threads 1 --num_parallel_workers 1 --ckpt_save_steps None --resume auto"
    paths = {"model_path": "pipeline", "dataset_config": f"{name}.yaml", "cache_folder": "cache", "output_path": name}
    paths |= {"pretrained_model_path": "model"} if name != "model" else {}
    check_wan.command(
        "train", *options.split(), *(w for key, path in paths.items() for w in (f"--{key}", folder / path))
    )
    return folder / name


def variants() -> dict[str, list[dict]]:
    def subject(prefix: str = "", **own: object) -> list[dict]:
        entries = [{"path": f"{prefix}stills", "num_frames": 1}, {"path": f"{prefix}clips", "num_repeats": 3}]
        return [entry | own for entry in entries]

    return {
        "plain": subject(),
        "preserved": subject(preservation_weight=1),
        "regularised": [*subject(), {"path": "known", "is_regularisation": True}],
        "marked": subject("marked-"),
        "masked": subject("marked-", loss_mask_path="mask.png"),
    }


def scores(pipeline: Pipeline, lora: Path | None, seed: int, strength: float = 1) -> str:
    def videos(prompts: clips.Prompts) -> Made:
        options = {"num_samples": SAMPLES, "batch_size": 32, "seed": seed, "lora_path": lora, "progress_bar": False}
        options |= {"lora_strength": strength} if lora else {}
        made = pipeline(list(prompts), **options, **check_wan.SAMPLING)
        return list(zip(made, (truth for truth in prompts.values() for _ in range(SAMPLES)), strict=True))

    def right(made: Made) -> str:
        return f"{sum(clips.judge(video) == truth for video, truth in made):3}/{len(made)}"

    subject, old = videos(SUBJECT), videos(clips.PROMPTS)
    # A ball only passes the corner, whereas the mark is lit in most frames.
    marked = sum(np.median(video[MARK].max(-1).mean((1, 2))) > 110 for video, _ in subject)
    unasked = sum(clips.judge(video) == truth for video, truth in videos(UNASKED))
    return f"subject {right(subject)}   old prompts {right(old)}   unasked {unasked:2}   with the mark {marked:2}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (folder / "pipeline/model_index.json").exists():
        check_wan.make_pipeline(folder / "pipeline", np.random.default_rng(0), LAYERS, some_marked)
    if not (folder / "mask.png").exists():
        write_footage(folder)
    known = [{"path": "known"}, {"path": "known-stills", "num_frames": 1}]
    model = train(folder, "model", known, f"--train_steps {MODEL_STEPS} --class_dropout_prob 0")
    pipeline = Pipeline.from_pretrained(model, keep_text_encoder=True, cpu_threads=1)
    for seed in options.seeds:
        print(f"seed {seed}  {'no LoRA':12} {scores(pipeline, None, seed)}", flush=True)
        for name, datasets in variants().items():
            own = f"--lora_rank 8 --trigger_word sks --train_steps {LORA_STEPS} --seed {seed}"
            print(
                f"seed {seed}  {name:12} {scores(pipeline, train(folder, f'{name}-{seed}', datasets, own), seed)}",
                flush=True,
            )
        # A LoRA also does less harm if it merely does less.
        print(f"seed {seed}  {'weakened':12} {scores(pipeline, folder / f'plain-{seed}', seed, WEAKER)}", flush=True)


if __name__ == "__main__":
    main()
