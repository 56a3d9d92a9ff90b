"""Each command's arguments. Jobs are imported last, so that help and config errors need no MindSpore."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mindone_opensora.base.errors import UserError
from mindone_opensora.cli.flags import Parser, parse_config
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.doctor import DoctorConfig
from mindone_opensora.config.load import dump, train_schema
from mindone_opensora.config.sampling import CalibrateConfig, SampleConfig
from mindone_opensora.config.tools import DecodeConfig, ReconstructConfig

Command = Callable[[Parser, Sequence[str]], int | None]


def _printable_config(parser: Parser, arguments: Sequence[str], choose_schema: Any) -> Any:
    """None once --print_config has been served."""
    parser.add_argument("--print_config", action="store_true", help="Print the resolved config as YAML, and stop.")
    config, others = parse_config(parser, arguments, choose_schema)
    if others["print_config"]:
        print(dump(config), end="")
        return None
    config.check_complete()
    return config


def demo(parser: Parser, arguments: Sequence[str]) -> None:
    """Train a tiny VAE and denoiser on drawn clips, then sample and score them. Needs no download."""
    parser.add_argument("--output_path", default="outputs/demo", metavar="DIR", help="[%(default)s]")
    parser.add_argument("--seed", type=int, default=0, help="[%(default)s]")
    parser.add_argument(
        "--device_target", choices=("CPU", "Ascend"), default="CPU", help="Ascend computes in bf16. [%(default)s]"
    )
    values = parser.parse(arguments)
    from mindone_opensora.demo import demo

    demo.run_demo(Path(values["output_path"]), values["seed"], values["device_target"])


def train(parser: Parser, arguments: Sequence[str]) -> int | None:
    """Train a model on a table of clips."""
    if config := _printable_config(parser, arguments, train_schema):
        from mindone_opensora.commands import train

        stopped_by = train.train(config)
        return 128 + stopped_by if stopped_by else 0
    return None


def sample(parser: Parser, arguments: Sequence[str]) -> None:
    """Make videos or images from prompts, and from images or videos."""
    if config := _printable_config(parser, arguments, lambda layers: SampleConfig):
        from mindone_opensora.commands import sample

        sample.sample(config)


def decode(parser: Parser, arguments: Sequence[str]) -> None:
    """Decode the latents that `sample` has left or kept."""
    if config := _printable_config(parser, arguments, lambda layers: DecodeConfig):
        from mindone_opensora.commands import decode

        decode.decode(config)


def calibrate(parser: Parser, arguments: Sequence[str]) -> None:
    """Fit step reuse to your weights, and write configs that make `sample` faster."""
    if config := _printable_config(parser, arguments, lambda layers: CalibrateConfig):
        from mindone_opensora.commands import calibrate

        calibrate.calibrate(config)


def reconstruct(parser: Parser, arguments: Sequence[str]) -> None:
    """Send clips through a VAE, score them by PSNR, SSIM and LPIPS, and write them side by side."""
    if config := _printable_config(parser, arguments, lambda layers: ReconstructConfig):
        from mindone_opensora.commands import reconstruct

        reconstruct.reconstruct(config)


def report(parser: Parser, arguments: Sequence[str]) -> None:
    """Write one page about a run: loss, speed, validation, skipped clips and previews."""
    parser.add_argument("run", metavar="OUT", type=Path, help="The run's output_path. It may still be training.")
    parser.add_argument("--output_path", type=Path, metavar="FILE", help="By default OUT/report.html.")
    values = parser.parse(arguments)
    from mindone_opensora.reports import report

    report.report(values["run"], values["output_path"])


def scan(parser: Parser, arguments: Sequence[str]) -> None:
    """Check every file of a table; with a config, also show its buckets."""
    parser.add_argument("table", metavar="TABLE", help="Table of clips, or a folder of them.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of a report.")
    config, others = parse_config(parser, arguments, train_schema)
    from mindone_opensora.commands import scan

    data = config.data.model_copy(update={"csv_path": others["table"]})
    with_buckets = bool(others["config"] or data.bucket_config or data.image_size)
    scan.scan(data, seed=config.run.seed, with_buckets=with_buckets, as_json=others["json"])


def cache(parser: Parser, arguments: Sequence[str]) -> None:
    """Store text embeddings and latents in cache_folder, so that training needs neither encoder."""
    parser.add_argument(
        "--decode", nargs="?", type=int, const=8, metavar="N", help="Also decode N cached views [8] into its decoded/."
    )
    config, others = parse_config(parser, arguments, train_schema)
    if not isinstance(config, DiffusionConfig):
        raise UserError(f"The family {config.family} trains on pixels, so there is nothing to cache.", "Run `train`.")
    config.data.require("csv_path", "cache_folder")
    from mindone_opensora.commands import cache

    cache.cache(config, others["decode"] or 0)


def convert(parser: Parser, arguments: Sequence[str]) -> None:
    """Convert weights between PyTorch, MindSpore and safetensors, or export a training run."""
    parser.add_argument("source", metavar="SRC", help="A weight file or folder, a training run, or a hub name.")
    parser.add_argument("target", metavar="DST", type=Path, help="The folder or file to write.")
    parser.add_argument("--config", type=Path, metavar="FILE", help="A config.json, for what shapes cannot tell.")
    parser.add_argument("--to", choices=("safetensors", "ckpt", "pth"), help="By default DST's suffix decides.")
    parser.add_argument(
        "--layout",
        choices=("diffusers", "original", "comfyui"),
        default="diffusers",
        help="Whose tensor names to write, if there is a choice. ComfyUI reads the original ones. [%(default)s]",
    )
    parser.add_argument("--dtype", metavar="fp32|bf16|fp16", help="By default each tensor keeps its type.")
    parser.add_argument("--use_ema", choices=("True", "False"), default="True", type=str.capitalize, help="[True]")
    parser.add_argument("--lora_path", metavar="LORA", help="A LoRA run or its export, to merge into SRC.")
    parser.add_argument("--lora_strength", type=float, default=1.0, metavar="X", help="[%(default)s]")
    values = parser.parse(arguments)
    from mindone_opensora.commands import convert

    ema = values.pop("use_ema") == "True"
    convert.convert(**values, ema=ema)


def plan(parser: Parser, arguments: Sequence[str]) -> None:
    """Estimate each bucket's peak memory on a card, and find the cheapest settings that fit."""
    parser.add_argument("--cards", type=int, default=8, metavar="N", help="Cards in the job. [%(default)s]")
    parser.add_argument("--write_buckets", type=Path, metavar="FILE", help="Write a config with batches of like cost.")
    parser.add_argument("--dry_run", action="store_true", help="Confirm with the Ascend compiler; takes minutes.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of a report.")
    config, others = parse_config(parser, arguments, train_schema)
    from mindone_opensora.commands import plan

    plan.plan(config, others["cards"], others["write_buckets"], others["dry_run"], others["json"])


def doctor(parser: Parser, arguments: Sequence[str]) -> int:
    """Check versions, the device and collectives; on a card, also every fused kernel and a training step."""
    config, _ = parse_config(parser, arguments, lambda layers: DoctorConfig)
    from mindone_opensora.commands import doctor

    return 0 if doctor.doctor(config) else 1


def bench(parser: Parser, arguments: Sequence[str]) -> None:
    """Measure the training step: memory and kernels in the Ascend dry run, and time on the CPU or a card."""
    names = "720p, 720p-zero2, 720p-traffic, narrow, wide; with a card, card-720p and card-360p."
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=names)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--card_tflops", type=float, metavar="N", help="Rated TFLOP/s for MFU; by default measured.")
    values = parser.parse(arguments)
    from mindone_opensora.commands import bench

    bench.bench(values["workloads"], values["json"], values["card_tflops"])


_LISTED = (demo, scan, cache, plan, train, report, sample, decode, calibrate, reconstruct, convert, doctor, bench)
COMMANDS: dict[str, Command] = {command.__name__: command for command in _LISTED}
