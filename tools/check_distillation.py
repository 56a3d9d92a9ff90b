"""Measures how much of a tiny teacher's accuracy, variety and motion its student keeps in four passes.

python tools/check_distillation.py FOLDER [NAME ...]    # needs the `bench` extra, and runs from a checkout

Half of the teachers' captions are wrong, so they need their guidance. A name is a family and the seed of a student.
A stage whose result is in FOLDER already is not run again.
"""

import argparse
from pathlib import Path

import check_wan
import numpy as np
from check_wan import command

from mindone_opensora import Pipeline
from mindone_opensora.demo import clips
from mindone_opensora.media import scores

NAMES = ("wan-0", "wan-1", "opensora-0", "opensora-1")
WAN_STEPS, OPENSORA_STEPS, CLIPS_PER_PROMPT, WRONG_SHARE = 7000, 4000, 64, 0.5
# Each teacher's best guidance, and the recipe, were chosen on the noise of seed 1, with students of seed 7.
GUIDANCE, SAMPLES, NOISE_SEED = {"wan": 3, "opensora": 5}, 32, 2027
RECIPE = "--train_steps 1500 --critic_updates 2 --batch_size 16 --lora_rank 32 --betas 0 0.99 --scheduler cosine_decay"
RECIPE += " --start_learning_rate 5e-4 --critic_learning_rate 1e-3"


def write_footage(folder: Path) -> Path:
    if not (folder / "clips.csv").exists():
        rng, prompts = np.random.default_rng(0), list(clips.PROMPTS)
        drawn = list(clips.captioned_clips(clips.PROMPTS, CLIPS_PER_PROMPT, rng))
        mixed = [(pixels, rng.choice(prompts) if rng.random() < WRONG_SHARE else own) for pixels, own in drawn]
        clips.write_dataset(folder, mixed)
    return folder / "clips.csv"


def wan_teacher(folder: Path) -> Path:
    if not (folder / "pipeline/model_index.json").exists():
        check_wan.make_pipeline(folder / "pipeline", np.random.default_rng(0))
    options = f"--family wan --image_size 32 32 --num_frames {clips.FRAMES} --target_fps {clips.FPS} --batch_size 32"
    options += " --drop_remainder True --scheduler cosine_decay --warmup_steps 20 --betas 0.9 0.95 --use_ema False"
    options += f" --flow_shift 5 --start_learning_rate 2e-3 --train_steps {WAN_STEPS} --log_interval 100"
    options += " --ckpt_save_steps None --cpu_threads 1 --num_parallel_workers 1 --resume auto"
    table = write_footage(folder.parent / "clips")
    paths = ("--csv_path", table, "--model_path", folder / "pipeline", "--cache_folder", folder / "cache")
    command("train", *options.split(), *paths, "--output_path", folder / "teacher")
    return folder / "teacher"


def opensora_teacher(folder: Path) -> Path:
    if not (folder / "demo/report.json").exists():
        command("demo", "--output_path", folder / "demo")
    table = write_footage(folder.parent / "clips")
    options = f"--train_steps {OPENSORA_STEPS} --val_csv_path None --ckpt_save_steps None --log_interval 100"
    options += " --cpu_threads 1"
    shared = ("-c", folder / "demo/model/config.yaml", "--csv_path", table, "--cache_folder", folder / "cache")
    if not (folder / "teacher").exists():
        command("cache", *shared)
    command("train", *shared, *options.split(), "--resume", "auto", "--output_path", folder / "teacher")
    return folder / "teacher"


def student_of(teacher: Path, output: Path, seed: int, recipe: str = RECIPE) -> Path:
    prompts = output.parent / "prompts.txt"
    prompts.write_text("\n".join(clips.PROMPTS))
    options = f"--steps 4 --guidance_scale {GUIDANCE[teacher.parent.name]} {recipe} --seed {seed}"
    options += " --use_recompute False --cpu_threads 1 --log_interval 50 --ckpt_save_steps 500 --resume auto"
    paths = ("--ckpt_path", teacher, "--prompt_path", prompts, "--output_path", output)
    command("distill", *paths, *options.split(), "--negative_prompt", "")
    return output


def measured(pipeline: Pipeline, seed: int = NOISE_SEED, samples: int = SAMPLES, **options: object) -> dict[str, float]:
    """Variety and motion are those of the right videos, since a wrong one would add to the first."""
    options |= {"num_samples": samples, "batch_size": 32, "seed": seed, "progress_bar": False}
    videos = pipeline(list(clips.PROMPTS), **options)
    by_prompt = zip(np.split(videos, len(clips.PROMPTS)), clips.PROMPTS.values(), strict=True)
    right = [[video for video in own if clips.judge(video) == truth] for own, truth in by_prompt]
    flat = [video for own in right for video in own]
    return {
        "right": 100 * len(flat) / len(videos),
        "variety": float(np.mean([scores.variety(list(map(scores.thumbnail, own))) for own in right if own[1:]])),
        "motion": float(np.mean(list(map(scores.motion, flat)))),
        "saturation": float(np.mean(list(map(scores.saturation, flat)))),
    }


def show(title: str, figures: dict[str, float], teacher: dict[str, float]) -> None:
    shares = "   ".join(f"{name} {figures[name] / teacher[name]:4.0%}" for name in figures if name != "right")
    print(f"{title:40} right {figures['right']:5.1f}%   {shares}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"By default all: {', '.join(NAMES)}.")
    options = parser.parse_args()
    folder, teachers = options.folder.resolve(), {"wan": wan_teacher, "opensora": opensora_teacher}
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"{min(unknown)} is none of {', '.join(NAMES)}.")
    for family in dict.fromkeys(name.split("-")[0] for name in options.names):
        teacher = teachers[family](folder / family)
        pipeline = Pipeline.from_pretrained(teacher, cpu_threads=1, negative_prompt="")
        full = measured(pipeline, sampling_steps=50, guidance_scale=GUIDANCE[family])
        show(f"{family}: teacher, 100 passes", full, full)
        show(f"{family}: teacher, 4 unguided steps", measured(pipeline, sampling_steps=4, guidance_scale=1), full)
        show(f"{family}: teacher, on the student's levels", measured(pipeline, sigmas="lightx2v"), full)
        for seed in (int(name[-1]) for name in options.names if name.startswith(family)):
            student = student_of(teacher, folder / family / f"student-{seed}", seed)
            show(
                f"{family}: student {seed}, 4 passes", measured(Pipeline.from_pretrained(student, cpu_threads=1)), full
            )


if __name__ == "__main__":
    main()
