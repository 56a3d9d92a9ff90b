"""Shows on a trained tiny Wan that a LoRA learns a subject, preserving spares old prompts, and masks work.

python tools/check_subject_lora.py FOLDER [SEED ...]    # needs the `bench` extra, and runs from a checkout

The model knows balls of four colours. The subject `sks` is a white one, in a folder of stills and a folder of clips.
A stage whose result is in FOLDER already is not run again.
"""

import argparse
import json
from pathlib import Path

import check_wan
import numpy as np
import train_sampling_models

from mindone_opensora import Pipeline
from mindone_opensora.demo import clips
from mindone_opensora.media.write import write_clip

STEPS, SAMPLES, EACH = 400, 8, 8
SUBJECT = {prompt.replace("white", "sks"): truth for prompt, truth in check_wan.WHITE.items()}
MARK, MASKED = np.s_[:, 1:7, 1:7], np.s_[:, :16, :16]
VARIANTS = {
    "plain": ("clean", ""),
    "preserved": ("clean", "--preservation_weight 1"),
    "marked": ("marked", ""),
    "masked": ("marked", "--loss_mask_path {folder}/mask.png"),
}


def write_footage(folder: Path, is_marked: bool) -> None:
    rng = np.random.default_rng(0)
    stills = [(pixels, "a sks ball") for pixels, _ in clips.stills(SUBJECT, EACH, rng)]
    for name, footage in (("stills", stills), ("clips", clips.captioned_clips(SUBJECT, EACH, rng))):
        for number, (pixels, caption) in enumerate(footage):
            if is_marked:
                pixels[MARK] = clips.COLOURS["yellow"]
            write_clip(path := folder / name / f"{number}.{'mp4' if len(pixels) > 1 else 'png'}", pixels, clips.FPS)
            path.with_suffix(".txt").write_text(caption)
    entries = [{"path": "stills", "num_frames": 1}, {"path": "clips", "num_repeats": 3}]
    (folder / "datasets.yaml").write_text(json.dumps({"trigger_word": "sks", "datasets": entries}))


def train(models: Path, name: str, seed: int) -> Path:
    folder, (footage, own) = models / "subject", VARIANTS[name]
    options = f"--family wan --image_size 32 32 --num_frames {clips.FRAMES} --target_fps {clips.FPS} --batch_size 16"
    options += f" --lora_rank 8 --start_learning_rate 2e-3 --scheduler cosine_decay --train_steps {STEPS} --seed {seed}"
    options += " --drop_remainder True --dynamic_shapes False --use_ema False --flow_shift 5 --log_interval 100"
    options += " --cpu_threads 1 --num_parallel_workers 1 --resume auto"
    paths = {"model_path": models / "wan/pipeline", "pretrained_model_path": models / "wan-0"}
    paths |= {"dataset_config": folder / footage / "datasets.yaml", "cache_folder": folder / "cache"}
    paths["output_path"] = folder / f"{name}-{seed}"
    words = [word.format(folder=folder) for word in f"{options} {own}".split()]
    check_wan.command("train", *words, *(word for name, path in paths.items() for word in (f"--{name}", path)))
    return paths["output_path"]


def scores(pipeline: Pipeline, lora: Path | None, seed: int) -> str:
    def videos(prompts: clips.Prompts) -> list[tuple[np.ndarray, tuple[str, str]]]:
        options = {"num_samples": SAMPLES, "batch_size": 32, "seed": seed, "lora_path": lora, "progress_bar": False}
        made = pipeline(list(prompts), **options, **check_wan.SAMPLING)
        return list(zip(made, np.repeat(list(prompts.values()), SAMPLES, 0).tolist(), strict=True))

    def right(made: list[tuple[np.ndarray, tuple[str, str]]]) -> str:
        return f"{sum(clips.judge(video) == tuple(truth) for video, truth in made):3}/{len(made)}"

    subject, old = videos(SUBJECT), videos(clips.PROMPTS)
    # A ball only passes the corner, whereas the mark is lit in most frames.
    marked = sum(np.median(video[MARK].max(-1).mean((1, 2))) > 110 for video, _ in subject)
    return f"subject {right(subject)}   old prompts {right(old)}   with the mark {marked:2}/{len(subject)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    models, folder = options.folder.resolve(), options.folder.resolve() / "subject"
    if not (models / "wan-0").exists():
        train_sampling_models.train_wan(models, 0, train_sampling_models.STEPS["wan-0"])
    if not (folder / "mask.png").exists():
        for name in ("clean", "marked"):
            write_footage(folder / name, name == "marked")
        mask = np.full((1, clips.SIDE, clips.SIDE, 3), 255, np.uint8)
        mask[MASKED] = 0
        write_clip(folder / "mask.png", mask, 1)
    pipeline = Pipeline.from_pretrained(models / "wan-0", keep_text_encoder=True, cpu_threads=1)
    for seed in options.seeds:
        for name in ("no LoRA", *VARIANTS):
            lora = train(models, name, seed) if name in VARIANTS else None
            print(f"seed {seed}  {name:10} {scores(pipeline, lora, seed)}", flush=True)


if __name__ == "__main__":
    main()
