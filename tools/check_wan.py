"""Shows that a tiny Wan learns the demo's prompts here, and that a LoRA on it gives the same frames in diffusers.

python tools/check_wan.py FOLDER    # needs the `bench` extra, and runs from a checkout

We train no Wan VAE, so diffusers trains a tiny one. The text encoder is random. The transformer learns four colours,
and a LoRA the fifth. A stage whose result is in FOLDER already is not run again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch

os.environ.setdefault("GLOG_v", "3")
sys.path.insert(0, str(Path(__file__).parents[1]))

from collections.abc import Callable

from mindone_opensora import Pipeline
from mindone_opensora.demo import clips
from mindone_opensora.media.transforms import normalise
from tests import wan_pipelines

CHANNELS, LAYERS, TEXT_LENGTH, VAE_STEPS, STEPS, LORA_STEPS, SAMPLES = 8, 6, 8, 900, 4000, 600, 4
WHITE = {prompt: truth for prompt, truth in clips.ALL_PROMPTS.items() if prompt not in clips.PROMPTS}
SIZE = {"num_frames": clips.FRAMES, "height": clips.SIDE, "width": clips.SIDE}
VAGUE = "a ball"  # the caption of one clip in nine, so that guidance has something to steer away from
MANY_SAMPLES = 32  # of each prompt, to compare the shortcuts
SAMPLING = SIZE | {"num_inference_steps": 20, "guidance_scale": 2.0, "negative_prompt": VAGUE}
Draw = Callable[[np.random.Generator, int], torch.Tensor]


def drawn(rng: np.random.Generator, count: int) -> torch.Tensor:
    truths = list(clips.ALL_PROMPTS.values())
    pixels = [clips.draw_clip(*truths[index], rng) for index in rng.integers(len(truths), size=count)]
    return torch.from_numpy(normalise(np.stack(pixels)))


def trained_vae(rng: np.random.Generator, draw: Draw = drawn, steps: int = VAE_STEPS) -> diffusers.AutoencoderKLWan:
    vae = diffusers.AutoencoderKLWan(base_dim=8, z_dim=CHANNELS, dim_mult=[1, 2, 4, 4], num_res_blocks=1)
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.05, cycle_momentum=False)
    for _ in range(steps):
        video = draw(rng, 4)
        latents = vae.encode(video).latent_dist.mode()
        restored = vae.decode(latents + 0.1 * latents.std() * torch.randn_like(latents)).sample
        loss = ((restored - video).square() * (1 + 3 * (video.amax(1, keepdim=True) > -0.5))).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        video = draw(rng, 64)
        latents = vae.encode(video).latent_dist.mode()
        print(f"The VAE reaches {10 * torch.log10(4 / (vae.decode(latents).sample - video).square().mean()):.1f} dB")
    vae.register_to_config(
        latents_mean=latents.mean((0, 2, 3, 4)).tolist(), latents_std=latents.std((0, 2, 3, 4)).tolist()
    )
    return vae


def new_transformer(layers: int) -> diffusers.WanTransformer3DModel:
    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 256, "freq_dim": 64, "num_layers": layers}
    return diffusers.WanTransformer3DModel(
        **sizes, in_channels=CHANNELS, out_channels=CHANNELS, text_dim=wan_pipelines.TEXT_WIDTH
    )


def shorten_text(transformer: Path) -> None:
    config = transformer / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"text_len": TEXT_LENGTH}))


def make_pipeline(
    folder: Path, rng: np.random.Generator, layers: int = LAYERS, draw: Draw = drawn, vae_steps: int = VAE_STEPS
) -> None:
    torch.manual_seed(0)
    tokenizer = wan_pipelines.tokenizer_of(" ".join(clips.ALL_PROMPTS).split(), tokenizers.pre_tokenizers.Whitespace())
    transformer = new_transformer(layers)
    parts = {"text_encoder": wan_pipelines.text_encoder_of(tokenizer), "scheduler": wan_pipelines.scheduler_of(3.0)}
    diffusers.WanPipeline(
        tokenizer, vae=trained_vae(rng, draw, vae_steps), transformer=transformer, **parts
    ).save_pretrained(folder)
    shorten_text(folder / "transformer")


def command(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "mindone_opensora", *map(str, words)], check=True)


def train(folder: Path, name: str, prompts: clips.Prompts, options: str) -> None:
    table = folder / f"clips-of-{len(prompts)}-prompts/clips.csv"
    if not table.exists():
        rng = np.random.default_rng(len(prompts))
        vague = [(pixels, VAGUE) for pixels, _ in clips.captioned_clips(prompts, 0 if prompts is WHITE else 2, rng)]
        clips.write_dataset(table.parent, [*clips.captioned_clips(prompts, 16, rng), *vague])
    train_on(table, folder, name, options)


def train_on(table: Path, folder: Path, name: str, options: str) -> None:
    shared = f"--family wan --image_size 32 32 --num_frames {clips.FRAMES} --target_fps {clips.FPS} --batch_size 16"
    shared += " --drop_remainder True --scheduler cosine_decay --warmup_steps 20 --betas 0.9 0.95 --use_ema False"
    shared += " --flow_shift 5 --log_interval 100 --ckpt_save_steps None --resume auto"
    paths = ("--csv_path", table, "--model_path", folder / "pipeline", "--cache_folder", folder / "cache")
    command("train", *f"{shared} {options}".split(), *paths, "--output_path", folder / name)


def right(pipeline: Pipeline, prompts: clips.Prompts, samples: int = SAMPLES, **options: float) -> str:
    videos = pipeline(list(prompts), num_samples=samples, batch_size=16, progress_bar=False, **SAMPLING, **options)
    truths = [truth for truth in prompts.values() for _ in range(samples)]
    return f"{sum(clips.judge(video) == truth for video, truth in zip(videos, truths, strict=True))} of {len(truths)}"


def main(folder: Path) -> None:
    if not (folder / "pipeline/model_index.json").exists():
        make_pipeline(folder / "pipeline", np.random.default_rng(0))
    train(folder, "model", clips.PROMPTS, f"--train_steps {STEPS} --start_learning_rate 3e-3")
    command("convert", folder / "model", folder / "transformer")
    adapted = f"--train_steps {LORA_STEPS} --start_learning_rate 3e-3 --lora_rank 8 --lora_alpha 4"
    train(folder, "lora", WHITE, f"{adapted} --pretrained_model_path {folder / 'transformer'}")
    command("convert", folder / "lora", folder / "adapter")

    plain, with_lora = (
        Pipeline.from_pretrained(folder / name, keep_text_encoder=True) for name in ("model", "adapter")
    )
    print(f"The model gets {right(plain, clips.PROMPTS)} of its samples right, and {right(plain, WHITE)} white ones.")
    rounded = Pipeline.from_pretrained(folder / "model", keep_text_encoder=True, int8=True)
    exact, in_int8 = (right(each, clips.PROMPTS, MANY_SAMPLES) for each in (plain, rounded))
    sparse = right(plain, clips.PROMPTS, MANY_SAMPLES, sparsity=0.64)
    print(f"On more noise it gets {exact} right; in int8 {in_int8}, and with sparse attention {sparse}.")
    print(f"With the LoRA it gets {right(with_lora, WHITE)} white ones right.")

    transformer = diffusers.WanTransformer3DModel.from_pretrained(folder / "transformer")
    theirs = diffusers.WanPipeline.from_pretrained(folder / "pipeline", transformer=transformer)
    theirs.load_lora_weights(folder / "adapter", weight_name="pytorch_lora_weights.safetensors")
    theirs.set_progress_bar_config(disable=True)
    gaps, rng = [], np.random.default_rng(1)
    for prompt in WHITE:
        latents = rng.standard_normal((1, CHANNELS, 3, 4, 4), np.float32)
        expected = wan_pipelines.frames_of(theirs, prompt, latents, max_sequence_length=TEXT_LENGTH, **SAMPLING)
        gaps.append(
            np.abs(with_lora(prompt, latents=latents, progress_bar=False, **SAMPLING).astype(int) - expected).max()
        )
    print(f"Its frames are at most {max(gaps)} grey level(s) from diffusers'.")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
