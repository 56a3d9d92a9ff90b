"""Each command's arguments. Jobs are imported last, so that help and config errors need no MindSpore."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from mindone_opensora.base.addresses import is_address
from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import require_folder
from mindone_opensora.base.host import without_collection
from mindone_opensora.base.waiting import doing
from mindone_opensora.cli.flags import Complete, Parser, parse_config
from mindone_opensora.cli.purpose import (
    is_for_reconstruction,
    is_for_sampling,
    names_a_training_job,
    split_training_config,
)
from mindone_opensora.cli.teacher import asks_for_help, with_any_teacher
from mindone_opensora.config import dataset_files
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.distillation import DISTILLATION_CONFIG
from mindone_opensora.config.load import (
    COMMAND_LINE,
    Layer,
    dump,
    flat_settings,
    options_of,
    read_layers,
    resolve,
    train_schema,
)
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.section import Section
from mindone_opensora.config.tools import DecodeConfig, DoctorConfig, EvaluateConfig, ReconstructConfig

Command = Callable[[Parser, Sequence[str]], int | None]


def _local_path(text: str) -> Path:
    """An address is not shown, since it may hold credentials."""
    if is_address(text):
        raise UserError("An address stands where this command needs a local path.", "Copy or mount the files.")
    return Path(text)


def _require_folders(config: Section) -> None:
    for name, option in options_of(type(config)).items():
        if name in ("output_path", "cache_folder") and (path := getattr(getattr(config, str(option.section)), name)):
            require_folder(Path(path), name)


def _with_recorded_table(config: Any) -> Any:
    if not (isinstance(config, TrainConfig) and (config.data.cache_folder or config.data.use_recorded_table)):
        return config
    from mindone_opensora.data.cache.tables import with_recorded_table

    return with_recorded_table(config)


def _printable_config(parser: Parser, arguments: Sequence[str], choose_schema: Any, complete: Complete = list) -> Any:
    """None once --print_config has been served."""
    parser.add_argument("--print_config", action="store_true", help="Print the resolved config as YAML, and stop.")
    config, others = parse_config(parser, arguments, choose_schema, complete)
    if others["print_config"]:
        print(dump(config), end="")
        return None
    _require_folders(config)
    config = _with_recorded_table(config)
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
    with doing("Loading MindSpore"):
        from mindone_opensora.demo import demo

    demo.run_demo(Path(values["output_path"]), values["seed"], values["device_target"])


def _train(config: TrainConfig | None) -> int | None:
    if not config:
        return None
    with doing("Loading MindSpore"):
        from mindone_opensora.commands import train

    stopped_by = train.train(config)
    return 128 + stopped_by if stopped_by else 0


def train(parser: Parser, arguments: Sequence[str]) -> int | None:
    """Train a model on a table of clips."""
    return _train(_printable_config(parser, arguments, train_schema))


def distill(parser: Parser, arguments: Sequence[str]) -> int | None:
    """Teach a model, a run or a model with LoRAs to sample in a few steps, from prompts alone."""
    missing = UserError("There is no teacher.", "Name it in --ckpt_path, or resume with -c RUN/config.yaml.")

    def on_the_recipe(given: list[Layer]) -> list[Layer]:
        if not (given or asks_for_help(arguments) or any(word.startswith("--family") for word in arguments)):
            raise missing
        return [*read_layers(DISTILLATION_CONFIG), *given]

    config = _printable_config(parser, arguments, train_schema, with_any_teacher(parser, arguments, on_the_recipe))
    if config and not config.learns_from_prompts:
        raise UserError(f"The objective is {config.objective}, and this command distils.", "Run `train`, or unset it.")
    if config and not (config.model.source() or config.run.resume):
        raise missing
    return _train(config)


def sample(parser: Parser, arguments: Sequence[str]) -> None:
    """Make videos or images from prompts, and from images or videos."""
    if config := _printable_config(parser, arguments, lambda layers: SampleConfig):
        with doing("Loading MindSpore"):
            from mindone_opensora.commands import sample

        sample.sample(config)


def decode(parser: Parser, arguments: Sequence[str]) -> None:
    """Decode the latents that `sample` has left or kept."""
    if config := _printable_config(parser, arguments, lambda layers: DecodeConfig):
        with doing("Loading MindSpore"):
            from mindone_opensora.commands import decode

        decode.decode(config)


def reconstruct(parser: Parser, arguments: Sequence[str]) -> None:
    """Send clips through a VAE, score them by PSNR, SSIM and LPIPS, and write them side by side."""
    if config := _printable_config(parser, arguments, lambda layers: ReconstructConfig):
        with doing("Loading MindSpore"):
            from mindone_opensora.commands import reconstruct

        reconstruct.reconstruct(config)


def report(parser: Parser, arguments: Sequence[str]) -> None:
    """Write one page about a run: loss, speed, validation, skipped clips and previews. Several are overlaid."""
    parser.add_argument(
        "runs", nargs="+", metavar="OUT", type=_local_path, help="A run's output_path. It may still be training."
    )
    parser.add_argument(
        "--output_path",
        type=_local_path,
        metavar="FILE",
        help="By default OUT/report.html, or comparison.html in the first run.",
    )
    values = parser.parse(arguments)
    from mindone_opensora.reports import report

    if len(values["runs"]) > 1:
        report.compare(values["runs"], values["output_path"])
    else:
        report.report(values["runs"][0], values["output_path"])


def evaluate(parser: Parser, arguments: Sequence[str]) -> None:
    """Compare checkpoints, runs and their starting weights, by held-out loss and by samples."""
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        type=_local_path,
        help="A run's output_path, or one checkpoint; with int8 or sparsity, any model.",
    )
    config, others = parse_config(parser, arguments, lambda layers: EvaluateConfig)
    _require_folders(config)
    with doing("Loading MindSpore"):
        from mindone_opensora.commands import evaluate

    evaluate.evaluate(others["runs"], config)


def prepare(parser: Parser, arguments: Sequence[str]) -> None:
    """Turn raw videos and images into tables of captioned clips, cut at scene changes."""
    parser.add_argument(
        "folder", metavar="FOLDER", type=_local_path, help="Footage, subfolders included. It is only read."
    )
    parser.epilog = f"Given a training config, -c makes the clips suit its lengths and sizes.\n\n{parser.epilog}"
    training, arguments = split_training_config(arguments)
    config, others = parse_config(parser, arguments, lambda layers: PrepareConfig)
    config.check_complete()
    from mindone_opensora.commands import prepare

    prepare.prepare(others["folder"], config, training.data if training else None)


def scan(parser: Parser, arguments: Sequence[str]) -> None:
    """Check every file of a table; with a config, also show its buckets."""
    parser.add_argument(
        "table", metavar="TABLE", nargs="?", help="Table of clips, a folder, one clip, or a --dataset_config."
    )
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of a report.")
    config, others = parse_config(parser, arguments, train_schema)
    from mindone_opensora.commands import scan

    if (table := others["table"]) and Path(table).suffix.lower() in dataset_files.SUFFIXES:
        given = Layer("The settings", flat_settings(config, exclude_unset=True))
        config = resolve(type(config), [given, Layer(COMMAND_LINE, {"dataset_config": table})])
    elif table:
        config = config.model_copy(update={"data": config.data.model_copy(update={"csv_path": table, "datasets": []})})
    elif not (config.data.csv_path or config.data.datasets):
        raise UserError("There is nothing to scan.", "Name a TABLE, or a --dataset_config.")
    has_sizes = all(
        each.bucket_config or each.image_size or each.has_listed_buckets for each in config.data.each_dataset()
    )
    scan.scan(config, with_buckets=bool(others["config"] or has_sizes), as_json=others["json"])


def cache(parser: Parser, arguments: Sequence[str]) -> None:
    """Store text embeddings and latents in cache_folder, so that training needs neither encoder."""
    parser.add_argument(
        "--decode", nargs="?", type=int, const=8, metavar="N", help="Also decode N cached views [8] into its decoded/."
    )
    parser.add_argument("--prune", action="store_true", help="Then delete the entries that no table uses.")
    config, others = parse_config(parser, arguments, train_schema)
    if not isinstance(config, DiffusionConfig):
        raise UserError(f"The family {config.family} trains on pixels, so there is nothing to cache.", "Run `train`.")
    if config.learns_from_prompts:
        raise UserError("This run learns from prompts, which it embeds by itself.", "Run `distill`.")
    config.data.require_clips()
    config.data.require("cache_folder")
    require_folder(Path(str(config.data.cache_folder)), "cache_folder")
    with doing("Loading MindSpore"):
        from mindone_opensora.commands import cache

    cache.cache(config, others["decode"] or 0, others["prune"])


def download(parser: Parser, arguments: Sequence[str]) -> None:
    """Fetch the weights that a config for training or sampling needs, so that it runs without a network."""
    parser.epilog = (
        "It takes the flags of `train`, of `sample` beside its config or --ckpt_path, or of `reconstruct` beside "
        f"--vae_checkpoint.\n\n{parser.epilog}"
    )
    schema = ReconstructConfig if is_for_reconstruction(arguments) else is_for_sampling(arguments) and SampleConfig
    choose_schema: Any = (lambda layers: schema) if schema else train_schema
    config, _ = parse_config(parser, arguments, choose_schema)
    from mindone_opensora.commands import download

    download.download(config)


def convert(parser: Parser, arguments: Sequence[str]) -> None:
    """Convert weights between PyTorch, MindSpore and safetensors, or export a training run."""
    parser.add_argument("source", metavar="SRC", help="A weight file or folder, a training run, or a hub name.")
    parser.add_argument("target", metavar="DST", type=_local_path, help="The folder or file to write.")
    parser.add_argument(
        "--config", type=_local_path, metavar="FILE", help="A config.json, for what shapes cannot tell."
    )
    parser.add_argument("--to", choices=("safetensors", "ckpt", "pth"), help="By default DST's suffix decides.")
    parser.add_argument(
        "--layout",
        choices=("diffusers", "original", "comfyui"),
        default="diffusers",
        help="Whose tensor names to write, if there is a choice. comfyui is for a LoRA or a single file. [%(default)s]",
    )
    parser.add_argument("--dtype", metavar="fp32|bf16|fp16", help="By default each tensor keeps its type.")
    parser.add_argument("--use_ema", choices=("True", "False"), default="True", type=str.capitalize, help="[True]")
    parser.add_argument(
        "--lora_path", action="append", metavar="LORA", help="A LoRA run or its export, to merge into SRC; repeatable."
    )
    parser.add_argument(
        "--lora_strength", action="append", type=float, metavar="X", help="Once for all LoRAs, or for each. [1.0]"
    )
    values = parser.parse(arguments)
    from mindone_opensora.commands import convert

    ema = values.pop("use_ema") == "True"
    convert.convert(**values, ema=ema)


@without_collection()
def plan(parser: Parser, arguments: Sequence[str]) -> None:
    """Estimate each bucket's memory and time on a card, and find the cheapest settings that fit."""
    parser.add_argument("--cards", type=int, default=8, metavar="N", help="Cards in the job. [%(default)s]")
    parser.add_argument(
        "--write_buckets", type=_local_path, metavar="FILE", help="Write a config with batches of like cost."
    )
    kinds = "a2, a3-560t, a3-752t, 950-84gb or 950-112gb"
    parser.add_argument("--card", default="a2", metavar="KIND", help=f"The hardware: {kinds}. [%(default)s]")
    parser.add_argument(
        "--card_constants", type=_local_path, metavar="FILE", help="What `bench --json` printed on your card."
    )
    parser.add_argument("--dry_run", action="store_true", help="Confirm with the Ascend compiler; takes minutes.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object instead of a report.")
    parser.epilog = f"With --ckpt_path, it plans what `distill` would do with these flags.\n\n{parser.epilog}"
    config, others = parse_config(parser, arguments, train_schema, with_any_teacher(parser, arguments))
    with doing("Loading MindSpore"):
        from mindone_opensora.commands import plan

    with suppress(UserError):  # a job may be planned before its cache is filled
        config = _with_recorded_table(config)
    flags = ("cards", "write_buckets", "dry_run", "json", "card_constants", "card")
    plan.plan(config, *(others[name] for name in flags))


def doctor(parser: Parser, arguments: Sequence[str]) -> int:
    """Check versions, collectives and the card's kernels; or, with a training config, that job's networks."""
    from mindone_opensora.commands.diagnosis import watcher
    from mindone_opensora.commands.diagnosis.report import Report, places_in

    def check(findings: Report) -> int:
        words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("-") else [word])]
        findings.places += places_in({flag.lstrip("-"): value for flag, value in pairwise(words)})
        choose_schema: Any = train_schema if names_a_training_job(arguments) else lambda layers: DoctorConfig
        config, _ = parse_config(parser, arguments, choose_schema)
        with doing("Loading MindSpore"):
            from mindone_opensora.commands import doctor

        doctor.doctor(config, findings)
        return 0 if findings.passed or findings.is_handed_over else 1

    parser.add_argument("--json", action="store_true", help="Print one JSON object, without paths or host names.")
    return watcher.watched(check) if "--json" in arguments else check(Report())


def bench(parser: Parser, arguments: Sequence[str]) -> None:
    """Measure the training step: memory, kernels and estimated time in the dry run; time on the CPU or a card."""
    names = "720p, 720p-zero2, 720p-traffic, 360p-zero2, 360p-auto, narrow, wide; with a card, card-constants, "
    names += "card-720p and card-360p."
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=names)
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    parser.add_argument("--card_tflops", type=float, metavar="N", help="Rated TFLOP/s for MFU; by default measured.")
    values = parser.parse(arguments)
    with doing("Loading MindSpore"):
        from mindone_opensora.commands import bench

    bench.bench(values["workloads"], values["json"], values["card_tflops"])


_LISTED = (
    demo,
    prepare,
    scan,
    cache,
    plan,
    download,
    train,
    distill,
    evaluate,
    report,
    sample,
    decode,
    reconstruct,
    convert,
    doctor,
    bench,
)
COMMANDS: dict[str, Command] = {command.__name__: command for command in _LISTED}
