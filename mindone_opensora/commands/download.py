"""`download`: fetches what a config needs from the hubs, so that its job runs without a network."""

from typing import NamedTuple

from mindone_opensora.config.autoencoders import VaeTrainConfig
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.config.load import flat_settings
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.config.schema import TrainConfig
from mindone_opensora.config.tools import ReconstructConfig
from mindone_opensora.data.old_caches import in_old_files
from mindone_opensora.weights.hubs import HubSource, is_hub_name, recorded_files
from mindone_opensora.weights.pipeline import encoder_sources

START, _TEXT, _VGG = "pretrained_model_path", "t5_model_name_or_path", "vgg_checkpoint"
SECOND_START = f"{START}_2"  # of the low-noise expert
# The options that name a job's weights, and what has the size of the released ones without a download.
STAND_INS: dict[str, str | None] = {
    START: None,
    SECOND_START: None,
    "vae_checkpoint": "random:full",
    _TEXT: "random:xxl",
    "image_encoder_path": "random:full",
    _VGG: "random:vgg",
    "disc_checkpoint": None,
}


class Download(NamedTuple):
    option: str  # that names it; for a part of a pipeline, model_path
    source: str
    bytes: int | None  # None if the hub does not tell
    is_present: bool  # in the hub's cache


def _is_needed(option: str, config: TrainConfig) -> bool:
    validates = bool(config.validation.val_csv_path)
    if option == _VGG and isinstance(config, VaeTrainConfig):
        return bool(config.loss.perceptual_loss_weight) or (validates and config.validation.eval_lpips)
    if option == _TEXT and isinstance(config, DiffusionConfig) and in_old_files(config.data, "text"):
        return validates or config.preview.has_prompts
    return option != "disc_checkpoint"  # which is never a hub's


def weight_sources(config: TrainConfig) -> dict[str, str]:
    """Return the job's weights, by the option that names them or would replace them."""
    settings, parts = flat_settings(config), {}
    if isinstance(config, DiffusionConfig) and (pipeline := settings.get("model_path")):
        parts = {START: config.model.source(), **encoder_sources(pipeline)}
    return {name: source for name in STAND_INS if (source := settings.get(name) or parts.get(name))}


def downloads_of(config: TrainConfig) -> list[Download]:
    """List the weights that come from a hub. Only configs are fetched, and an unreachable hub costs a few seconds."""
    settings = flat_settings(config)
    if is_hub_name(pipeline := settings.get("model_path") or ""):
        HubSource(pipeline).answers_soon()
    sources = weight_sources(config)
    if isinstance(config, DiffusionConfig) and config.model.side() == "both":
        sources[SECOND_START] = config.model.of_expert("low").source() or ""
    return [
        Download(option if settings.get(option) else "model_path", source, *HubSource(source).size())
        for option, source in sources.items()
        if is_hub_name(source) and _is_needed(option, config)
    ]


def _open_for_training(config: TrainConfig) -> None:
    from mindone_opensora.encoders.lpips import Perceptual  # these import MindSpore
    from mindone_opensora.sampling.settings import Defaults
    from mindone_opensora.training.objectives.expert_pair import open_denoising
    from mindone_opensora.training.objectives.objective import open_objective

    if not isinstance(config, DiffusionConfig):
        open_objective(config)
        if isinstance(config, VaeTrainConfig) and _is_needed(_VGG, config):
            Perceptual(config.lpips, config.runtime.dtype).check()
        return
    objective = open_denoising(config)
    model, _ = objective.model, ([start.weights for start in objective.starts.values()], objective.start_loras)
    Defaults.of(model)  # previews and samples read the scheduler
    for encoder in model.video_encoders():
        encoder.check()
    if _is_needed(_TEXT, config):
        model.text.check()


def _open_for_sampling(config: SampleConfig) -> None:
    from mindone_opensora.sampling.generator import open_generator

    model, settings = open_generator(config).model, config.sampling
    if not settings.text_embed_folder or settings.negative_prompt:
        model.text.check()


def _open_for_reconstruction(config: ReconstructConfig) -> None:
    from mindone_opensora.encoders.lpips import Perceptual
    from mindone_opensora.modeling.autoencoder import open_vae

    open_vae(config.vae, None, ema=config.reconstruction.use_ema).check()
    if config.reconstruction.eval_lpips:
        Perceptual(config.lpips, config.vae.vae_dtype).check()


def download(config: TrainConfig | SampleConfig | ReconstructConfig) -> None:
    """Open the weights as the job will, so that exactly its files are fetched. No tensor is loaded."""
    with recorded_files() as files:
        if isinstance(config, SampleConfig):
            job = "`sample`"
            _open_for_sampling(config)
        elif isinstance(config, ReconstructConfig):
            job = "`reconstruct`"
            _open_for_reconstruction(config)
        else:
            job = "`distill`" if config.learns_from_prompts else "`cache` and `train`"
            _open_for_training(config)
    for folder in sorted({file.parent for file in files}):
        print(f"{sum(file.stat().st_size for file in files if file.parent == folder) / 1e9:8.2f} GB  {folder}")
    if files:
        print(f"With these files, {job} can run this config without a network.")
    else:
        print(f"For {job}, this config needs nothing from a hub.")
