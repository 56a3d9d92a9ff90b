"""The config of `evaluate`. What it leaves unset comes from the first run."""

from mindone_opensora.config.buckets import Frames, Side
from mindone_opensora.config.schema import CommandConfig
from mindone_opensora.config.section import Section, option


class EvaluationConfig(Section):
    output_path: str | None = option(None, "Folder for the page and the samples; by default RUN/evaluation.")
    max_checkpoints: int = option(5, "The most to take from each run, besides its starting weights.", ge=1, le=100)
    use_ema: bool = option(True, "Take a checkpoint's averaged weights, as `sample` does.")
    val_csv_path: str | None = option(None, "Table of held-out clips; by default the first run's.")
    val_video_folder: str | None = option(None, "Folder that its paths start from; by default the table's own.")
    val_batches: int | None = option(None, "The most held-out batches to use; by default the run's.", ge=1, le=1000)
    num_eval_timesteps: int | None = option(None, "Noise levels of the loss; by default the run's.", ge=1, le=100)
    captions: list[str] = option(
        [], "Prompts; by default the run's previews, or four held-out captions.", max_length=100
    )
    reference_path: list[str] = option([], "For a model that starts from an image: one for each of those prompts.")
    preview_size: tuple[Frames, Side, Side] | None = option(None, "Frames, height and width; by default the run's.")
    sampling_steps: int | None = option(None, "Denoising steps; by default those of the run's previews.", ge=2, le=1000)
    guidance_scale: float | None = option(None, "Weight of the prompt; by default that of the run's previews.", ge=0)
    fast: bool = option(False, "Sample as `sample --fast` does.")
    seed: int = option(42, "With the prompt, decides a sample's noise.", ge=0)


class EvaluateConfig(CommandConfig):
    evaluation: EvaluationConfig = EvaluationConfig()
