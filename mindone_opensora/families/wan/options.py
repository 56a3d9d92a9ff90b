"""The config of the `wan` family."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import model_validator

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.buckets import MAX_BUCKET_FRAMES
from mindone_opensora.config.data import PipelineDataConfig
from mindone_opensora.config.diffusion import DiffusionConfig, DropoutConfig, LoraConfig
from mindone_opensora.config.encoders import RANDOM_PREFIX, text_stand_in
from mindone_opensora.config.section import Section, Trait, option
from mindone_opensora.families.wan.releases import FRAME_STEP, RELEASES, preset_of
from mindone_opensora.weights import pipeline
from mindone_opensora.weights.expert_names import side_in_name

_USUAL_TURN = 25


def frames_problem(frames: int) -> str | None:
    if frames % FRAME_STEP == 1:
        return None
    below = frames - (frames - 1) % FRAME_STEP
    return f"the frames must be {FRAME_STEP}N + 1, such as {below} or {below + FRAME_STEP}, not {frames}"


class WanDataConfig(PipelineDataConfig):
    frame_step, released_sizes = FRAME_STEP, ((480, 832), (704, 1280), (720, 1280))

    num_frames: int = option(81, "Frames of the fixed bucket.", ge=1, le=MAX_BUCKET_FRAMES)
    target_fps: float | None = option(16, "Resample videos to this frame rate; the 5B has 24.", ge=1, le=240)
    side_multiple: int = option(16, "Round the buckets' sides to multiples of this; the 5B needs 32.", ge=1, le=256)

    @property
    def side_step(self) -> int:
        return self.side_multiple

    @model_validator(mode="after")
    def _suits_wan(self) -> "WanDataConfig":
        lengths = [frames for entries in (self.bucket_config or {}).values() for frames in entries]
        for frames in [self.num_frames] if self.image_size else lengths:
            if problem := frames_problem(frames):
                raise ValueError(problem)
        return self


class PartsConfig(pipeline.PipelineConfig):
    preset: (
        Literal[
            "2.1-t2v-1.3b",
            "2.1-t2v-14b",
            "2.1-i2v-14b-480p",
            "2.1-i2v-14b-720p",
            "2.1-flf2v-14b-720p",
            "2.1-vace-1.3b",
            "2.1-vace-14b",
            "2.2-ti2v-5b",
            "2.2-t2v-a14b",
            "2.2-i2v-a14b",
            "2.2-vace-fun-a14b",
        ]
        | None
    ) = option(None, "Without model_path: the released model whose form to take.")
    image_encoder_path: str | None = option(None, "CLIP's weights, in place of the pipeline's; or random:tiny.")
    expert: Literal["high", "low", "both"] | None = option(
        None, "Which of two experts to train, on its side of the boundary; both trains a LoRA for each."
    )
    pretrained_model_path_2: str | None = option(
        None, "With both: the low-noise expert's weights, in place of the pipeline's.", Trait.FREE
    )
    base_lora_path_2: list[str] = option(
        [], "With both: LoRAs for the low-noise expert; base_lora_path is then for the other alone.", Trait.FREE
    )
    base_lora_strength_2: list[float] = option([], "Factor on all of those, or on each; by default 1.")
    expert_turn: int = option(
        _USUAL_TURN, "With both: each one's updates in a round. Every round loads a model.", ge=1, le=1_000_000
    )
    boundary_ratio: float | None = option(
        None, "The noise level between the experts; by default the model's own.", gt=0, lt=1
    )
    enable_tiling: bool = option(False, "Run the VAE on overlapping tiles, which saves memory and changes the values.")
    vae_tile_size: int | None = option(None, "Do so with squares of this many pixels, in place of 256.", ge=32)

    @model_validator(mode="after")
    def _has_a_side(self) -> "PartsConfig":
        if self.boundary_ratio and not self.expert:
            raise ValueError("boundary_ratio needs expert, which is high, low or both")
        if self.expert != "both" and (self.pretrained_model_path_2 or self.expert_turn != _USUAL_TURN):
            raise ValueError("pretrained_model_path_2 and expert_turn need expert both")
        if self.base_lora_path_2 and self.expert != "both":
            raise ValueError("base_lora_path_2 needs expert both")
        if self.base_lora_strength_2 and not self.base_lora_path_2:
            raise ValueError("base_lora_strength_2 needs base_lora_path_2")
        return self

    def side(self) -> str | None:
        return self.expert

    def places_base_loras(self) -> bool:
        return bool(self.base_lora_path_2)

    def turn_length(self) -> int:
        return self.expert_turn

    def of_expert(self, side: str) -> "PartsConfig":
        is_single = not self.model_path or len(pipeline.denoiser_sources(self.model_path)) == 1
        if (
            side == "low"
            and is_single
            and (self.model_path or self.pretrained_model_path)
            and not self.pretrained_model_path_2
        ):
            raise UserError(
                f"expert is both, and {self.model_path or self.pretrained_model_path} is one network.",
                "Name a pipeline of two experts in model_path, or the low-noise one in pretrained_model_path_2.",
            )
        weights = self.pretrained_model_path_2 if side == "low" else self.pretrained_model_path
        own: dict[str, object] = {"expert": side, "pretrained_model_path": weights}
        if side == "low" and self.base_lora_path_2:
            own |= {"base_lora_path": self.base_lora_path_2, "base_lora_strength": self.base_lora_strength_2}
        return self.model_copy(update=own)

    def source(self) -> str | None:
        if self.expert == "both":
            return self.of_expert("high").source()
        if self.expert and (side := side_in_name(self.pretrained_model_path or "")) not in (None, self.expert):
            raise UserError(
                f"{self.pretrained_model_path} is named as the {side}-noise expert, and expert is {self.expert}.",
                f"Pass --expert {side}, or name the other expert's file.",
            )
        if self.pretrained_model_path or not self.model_path:
            return self.pretrained_model_path
        sources = pipeline.denoiser_sources(self.model_path)
        if not sources:
            return super().source()  # opening that tells what is wrong with the path
        if len(sources) == 2 and not self.expert:
            raise UserError(f"{self.model_path} has two experts.", "Pass --expert both, high or low.")
        return sources[-1] if self.expert == "low" else sources[0]


class NoiseConfig(DropoutConfig):
    sample_method: Literal["logit-normal", "uniform"] = option("logit-normal", "Distribution of the noise levels.")
    logit_loc: float = option(0.0, "Mean of the logit-normal distribution.", ge=-10, le=10)
    logit_scale: float = option(1.0, "Its deviation.", gt=0, le=10)
    flow_shift: float = option(3.0, "Shift of the levels towards noise; 1 is none.", gt=0, le=1000)
    loss_weighting: Literal["none", "bell"] = option("none", "bell favours the middle levels, as DiffSynth does.")
    first_frame_probability: float = option(
        0.0, "For the 5B: the share of clips whose first frame is given, as in image to video.", ge=0, le=1
    )
    last_frame_probability: float = option(
        0.0, "For 2.2's image to video: the share of clips whose last frame is given too.", ge=0, le=1
    )


class BranchConfig(Section):
    new_branch_layers: list[int] = option(
        [], "Start a VACE branch on a plain model, with a hint after each of these blocks.", max_length=1000
    )
    branch_only: bool = option(True, "Train VACE's branch alone; False trains or adapts the main blocks too.")
    made_controls: list[Literal["edges", "grey", "inpaint", "outpaint", "extend"]] = option(
        ["edges", "grey", "inpaint", "outpaint", "extend"],
        "Controls to make of a clip whose row names none; a step draws one. A kind may be repeated.",
        max_length=100,
    )


class WanLoraConfig(LoraConfig):
    lora_targets: list[str] = option([], "Endings of the names of the blocks' layers to adapt; by default all of them.")


class WanTrainConfig(DiffusionConfig):
    is_multilingual = is_staged = True
    alternatives = (
        *DiffusionConfig.alternatives,
        ("model_path", "preset"),
        ("model_path", "transformer"),
        ("pretrained_model_path", "transformer"),
        ("bucket_config", "image_size"),
    )
    fills_cache = True

    data: WanDataConfig = WanDataConfig()
    model: PartsConfig = PartsConfig()
    lora: WanLoraConfig = WanLoraConfig()
    noise: NoiseConfig = NoiseConfig()
    branch: BranchConfig = BranchConfig()

    def adapters(self) -> LoraConfig:
        return self.lora

    @staticmethod
    def image_to_video_options(names: Sequence[object]) -> dict[str, float]:
        """Return the options with which a model of these names learns image to video. Only the 5B needs any."""
        return {"first_frame_probability": 1} if any("ti2v" in str(name).lower() for name in names) else {}

    def offline_settings(self) -> dict[str, str | None]:
        model = self.model
        preset = preset_of(model.model_path or "")
        if not preset or Path(str(model.model_path)).exists():
            return model.text_stand_in()
        sized = {
            "vae_checkpoint": "2.2" if RELEASES[preset].transformer["out_channels"] == 48 else "full",
            "t5_model_name_or_path": "xxl",
            **({"image_encoder_path": "full"} if RELEASES[preset].transformer["image_dim"] else {}),
        }
        absent = {
            name: RANDOM_PREFIX + size for name, size in sized.items() if not Path(getattr(model, name) or "?").exists()
        }
        return {"model_path": None, "preset": preset, **absent, **text_stand_in(model.t5_model_name_or_path)}
