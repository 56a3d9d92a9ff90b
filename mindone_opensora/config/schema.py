"""Sections that every model family shares."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.registry import DEFAULTS, FAMILIES, OBJECTIVES
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.section import Section, Trait, option, spelt_as

CONFIG_VERSION = 1
MAX_EPOCHS = 1_000_000  # each is planned at the start, to count the run's updates
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Fraction = Annotated[float, Field(ge=0, lt=1)]


class RuntimeConfig(Section):
    traits = (Trait.FREE, Trait.LOADING, Trait.MACHINE)

    device_target: Literal["auto", "Ascend", "CPU"] = option(
        "auto", "Where to compute; auto takes a card if present.", Trait.NOTED
    )
    mode: int = option(0, "0 compiles graphs; 1 runs operator by operator, for debugging.", ge=0, le=1)
    jit_level: Literal["O0", "O1"] = option("O1", "O0 launches kernels one by one; O1 also fuses them.")
    max_device_memory: str | None = option(
        None, "Cap on the card's memory pool, as in 55GB.", pattern=r"^\d+(\.\d+)?GB$"
    )
    dtype: Precision = option(
        "auto", "Compute type of the main network; auto is bf16 on Ascend and fp32 on CPU.", Trait.NOTED
    )
    enable_flash_attention: bool | None = option(
        None, "Fused attention; by default wherever the device has it.", Trait.NOTED
    )
    fast_kernels: bool = option(
        True, "Unpadded attention and fused matrix products, if they pass a trial on the card.", Trait.NOTED
    )
    dynamic_shapes: bool | None = option(None, "One graph for all shapes; by default when training on several.")
    cpu_threads: int | None = option(
        None, "Threads for CPU kernels; by default all cores. 1 suits tiny models.", Trait.NOTED, ge=1, le=4096
    )
    deterministic: bool = option(
        False, "Slower kernels and collectives on cards, with which a run repeats exactly.", Trait.NOTED
    )


class ParallelConfig(Section):
    traits = (Trait.FREE, Trait.COMMAND, Trait.MACHINE)

    use_parallel: bool | None = option(None, "True insists on a launcher; by default msrun or mpirun is detected.")
    sequence_parallel_shards: int = option(1, "Ranks that share each sample.", Trait.NOTED, ge=1)


class ShardingConfig(ParallelConfig):
    zero_stage: int = option(
        0, "Split the optimizer (1), also the gradients (2), also the weights (3).", Trait.NOTED, ge=0, le=3
    )
    zero_group_size: int | None = option(
        None,
        "Split the gradients and weights only among this many neighbouring ranks, such as a node's; by default all.",
        Trait.NOTED,
        ge=1,
        le=65_536,
    )
    offload_optimizer: bool = option(
        False, "Keep master weights and moments in host memory, and update them there.", Trait.NOTED
    )
    offload_parameters: bool = option(
        False, "Keep a LoRA's frozen blocks on the host until each runs; or at stage 3, trained weights between passes."
    )
    offload_activations: bool = option(False, "For a LoRA: keep what the backward pass will need on the host.")


class OptimizerConfig(Section):
    start_learning_rate: float = option(1e-4, "Learning rate after the warm-up.", gt=0)
    end_learning_rate: float = option(0.0, "Learning rate at the end of a decay.", ge=0)
    scheduler: Literal["constant", "cosine_decay", "linear_decay", "polynomial_decay"] = option(
        "constant", "Rate after the warm-up; the polynomial has the power 0.9."
    )
    warmup_steps: int = option(0, "Updates over which the rate rises linearly.", ge=0)
    decay_steps: int | None = option(None, "Length of the decay; by default all updates after the warm-up.", ge=1)
    betas: tuple[Fraction, Fraction] = option((0.9, 0.999), "AdamW's moment decays.")
    optim_eps: float = option(1e-8, "AdamW's epsilon.", ge=1e-30)
    weight_decay: float = option(0.0, "Decoupled weight decay; biases and norm gains are exempt.", ge=0)
    max_grad_norm: float | None = option(1.0, "Clip the global gradient norm to this; None does not clip.", gt=0)
    gradient_accumulation_steps: int = option(1, "Batches per rank in one update.", Trait.FREE, ge=1, le=65_536)
    loss_scaler_type: Literal["auto", "static", "dynamic"] = option("auto", "auto is dynamic for fp16, else static.")
    init_loss_scale: float | None = option(None, "First loss scale; by default 65536 if dynamic, else 1.", gt=0)
    loss_scale_factor: float = option(2.0, "Factor by which a dynamic scale grows and shrinks.", gt=1)
    scale_window: int = option(2000, "Finite updates in a row after which a dynamic scale grows.", ge=1)
    max_skipped_updates: int = option(20, "Stop after this many non-finite updates in a row.", Trait.FREE, ge=1)
    use_ema: bool = option(True, "Keep a moving average of the weights, in host memory.")
    ema_decay: Fraction = option(0.99, "Share of the average that each update keeps, after the warm-up.")
    ema_warmup: bool = option(True, "Update n keeps at most n / (n + 9), so that the starting weights fade out.")


class RunConfig(Section):
    traits = (Trait.FREE,)

    output_path: str | None = option(None, "Folder for checkpoints, metrics and previews.")
    output_name: str | None = option(
        None,
        "Begins the names of a LoRA's files; by default the name of output_path.",
        pattern=r"^[^/\\\x00-\x1f]{1,60}$",
    )
    seed: int = option(42, "Decides the initial weights, the data order and all noise.", Trait.ORDERING, ge=0)
    train_steps: int | None = option(None, "Stop after this many updates in all.", ge=1)
    epochs: int | None = option(None, "Stop after this many passes over the data, unless train_steps is set.", ge=1)
    use_recompute: bool | Literal["auto", "full"] = option(
        False,
        "Recompute blocks in the backward pass, to save memory. True keeps the output of attention among all tokens, "
        "where it fits; full keeps nothing; auto keeps all that the memory cap allows.",
    )
    log_interval: int = option(1, "Updates between lines of metrics.jsonl.", ge=1)
    ckpt_save_steps: int | None = option(500, "Updates between checkpoints; the last update is always saved.", ge=1)
    ckpt_save_epochs: int | None = option(None, "Also save after every so many epochs.", ge=1)
    ckpt_save_minutes: float | None = option(None, "Also save when this many minutes have passed.", gt=0)
    ckpt_max_keep: int = option(3, "Checkpoints to keep whole. An older LoRA loses only its optimizer state.", ge=1)
    compile_cache: bool = option(True, "Keep the compiled gradient graph in output_path, for restarts.")
    profile: bool = option(False, "Write a MindSpore profile of two early updates into output_path/profile.")
    trackers: list[Literal["swanlab", "wandb"]] = option([], "Also log to these; each needs its client installed.")
    tracker_project: str = option("mindone-opensora", "The trackers' project.", min_length=1)
    resume: str | None = option(None, "auto continues the run in output_path, if any; or a run or checkpoint folder.")
    accept_changes: bool = option(False, "Resume although the data, or settings that steer the run, have changed.")


class ValidationConfig(Section):
    traits = (Trait.FREE,)

    val_csv_path: str | None = option(None, "Table of held-out clips for the validation loss.")
    val_video_folder: str | None = option(None, "Folder that its paths start from; by default the table's own.")
    val_steps: int | None = option(500, "Updates between validations and previews.", ge=1)
    val_epochs: int | None = option(None, "Also validate after every so many epochs.", ge=1)
    val_batches: int = option(8, "The most held-out batches to use.", ge=1)
    num_eval_timesteps: int = option(5, "Evenly spaced noise levels in the validation loss.", ge=1, le=1000)


class CommandConfig(Section):
    config_version: int = option(CONFIG_VERSION, "Version of the config format.", ge=1, le=CONFIG_VERSION)
    runtime: RuntimeConfig = RuntimeConfig()


class TrainConfig(CommandConfig):
    """What the training loop reads. Each family adds the sections that its model reads."""

    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("train_steps", "epochs"),
        ("csv_path", "datasets"),
        ("bucket_config", "bucket_area", "size_buckets"),
        ("image_size", "bucket_area", "size_buckets"),
    )
    fills_cache: ClassVar[bool] = False  # whether `train` first does what `cache` does
    needs_captions: ClassVar[bool] = False
    is_multilingual: ClassVar[bool] = False  # whether its text encoder reads more than European languages
    splits_samples: ClassVar[bool] = False  # whether the family has sequence parallelism

    family: str = option(DEFAULTS["family"], f"{' or '.join(FAMILIES.built_in)}.")
    objective: str = option("reconstruction", "What the run minimises.")
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    parallel: ShardingConfig = ShardingConfig()
    validation: ValidationConfig = ValidationConfig()

    @field_validator("family", "objective")
    @classmethod
    def _name_in_any_case(cls, name: str) -> str:
        return spelt_as(name, [*FAMILIES.names(), *OBJECTIVES.names()])

    @model_validator(mode="after")
    def _can_split_samples(self) -> "TrainConfig":
        if self.parallel.sequence_parallel_shards > 1 and not self.splits_samples:
            raise ValueError(f"{self.family} has no sequence parallelism, so sequence_parallel_shards must be 1")
        return self

    @model_validator(mode="after")
    def _can_offload(self) -> "TrainConfig":
        parallel, what = self.parallel, "a LoRA of a model that attends among all tokens"
        if parallel.offload_activations and not self.can_stream:
            raise ValueError(f"offload_activations is for {what}")
        if parallel.offload_parameters and not self.can_stream and parallel.zero_stage != 3:
            raise ValueError(f"offload_parameters needs zero_stage 3, or {what}")
        return self

    @property
    def can_stream(self) -> bool:
        """Whether the network's blocks can run one at a time."""
        return False

    @property
    def streams(self) -> bool:
        return self.can_stream and (self.parallel.offload_parameters or self.parallel.offload_activations)

    def check_complete(self) -> None:
        if not self.learns_from_prompts:
            self.data.require_clips()
        self.run.require("output_path")
        if self.run.train_steps is None and self.run.epochs is None:
            raise UserError("The run has no length.", "Pass --train_steps or --epochs.")
        if self.run.train_steps is None and (self.run.epochs or 0) > MAX_EPOCHS:
            raise UserError(f"epochs is {self.run.epochs:,}, and the limit is {MAX_EPOCHS:,}.", "Use train_steps.")

    @property
    def learns_from_prompts(self) -> bool:
        return bool(OBJECTIVES[self.objective].training_set)

    @property
    def preserves(self) -> bool:
        """Whether each batch has a second pass, which holds a LoRA to its model."""
        return False

    def cleans_captions(self) -> bool:
        return False

    def keeps_words(self) -> bool:
        """Whether the cleaning of captions is the one that deletes no words."""
        return False

    def offline_settings(self) -> dict[str, str | None]:
        """Return settings that give networks of the same sizes without a download, if the family knows any."""
        return {}
