"""Keys of upstream's configs that change no result, or that are accepted at upstream's own default alone."""

from typing import Any

from mindone_opensora.cli.legacy.rules import Rule, Table, needless, only


def _fixed(reason: str, defaults: dict[str, Any]) -> Table:
    return {name: only(Any, (value,), reason, "Remove it.") for name, value in defaults.items()}


def _off(reason: str, remedy: str) -> Rule:
    return only(bool, (False,), reason, remedy)


def _download_keys(*groups: str) -> Table:
    rules = {
        "cache_dir": needless(str, "HF_HOME says where downloads are kept"),
        "local_files_only": needless(bool, "HF_HUB_OFFLINE=1 keeps every download off"),
    }
    return {f"{group}.{key}": rule for group in groups for key, rule in rules.items()}


_FORM = "the preset or the weights decide the network's form"
_SCHEDULE = {"num_timesteps": 1000, "transform_scale": 1.0, "diffusion_steps": 1000, "noise_schedule": "linear"}
_SCHEDULE |= {"learn_sigma": True, "use_kl": False, "sigma_small": False, "predict_xstart": False}
_SCHEDULE |= {"rescale_learned_sigmas": False}
_NETWORK = {"in_channels": 4, "caption_channels": 4096, "mlp_ratio": 4.0, "pred_sigma": True, "drop_path": 0.0}
_FEATURES = _off("upstream's stored features are not read", "Train on the clips, and store features with `cache`.")

_BOTH: Table = {
    **_download_keys("model", "vae", "text_encoder"),
    **_fixed("the noise schedule is the released one", {f"scheduler.{key}": v for key, v in _SCHEDULE.items()}),
    **_fixed(_FORM, {f"model.{key}": value for key, value in _NETWORK.items()}),
    "model.patch_size": only(list[int], ([1, 2, 2],), _FORM, "Remove it."),
    "model.skip_y_embedder": _FEATURES,
    "text_encoder.device": needless(str, "device_target decides it"),
}

TRAIN: Table = {
    **_BOTH,
    **_download_keys("model.vae_2d"),
    **_fixed("training does not normalise latents", {"model.shift": 0.0, "model.scale": 1.0}),
    **dict.fromkeys(("load_text_features", "load_video_features", "dataset.dummy_text_feature"), _FEATURES),
    **dict.fromkeys(
        ("pin_memory", "cache_pin_memory", "pin_memory_cache_pre_alloc_numels"),
        needless(Any, "the loader manages its own memory"),
    ),
    **dict.fromkeys(("scheduler.num_sampling_steps", "scheduler.cfg_scale"), needless(Any, "only sampling reads it")),
    **dict.fromkeys(
        ("vae_out_channels", "text_encoder_output_dim", "text_encoder_model_max_length"),
        needless(int, "upstream reads it only with stored features"),
    ),
    "start_from_scratch": needless(bool, "a run that is not resumed starts at step 0"),
}

SAMPLE: Table = {
    **_BOTH,
    **_fixed("sampling takes continuous times", {"scheduler.use_discrete_timesteps": False}),
    **dict.fromkeys(
        (
            *("model.freeze_y_embedder", "model.only_train_temporal", "model.class_dropout_prob"),
            *("scheduler.sample_method", "scheduler.loc", "scheduler.scale"),
        ),
        needless(Any, "only training reads it"),
    ),
    **dict.fromkeys(("sample_name", "prompt_as_path"), needless(Any, "a file is named after its number and prompt")),
    "verbose": needless(Any, "progress is always shown"),
    "start_index": only(int, (0,), "every prompt is sampled", "Give only the prompts that you want."),
    "end_index": only(Any, (None,), "every prompt is sampled", "Give only the prompts that you want."),
    "llm_refine": _off("prompts are not rewritten", "Rewrite them beforehand."),
    "watermark": _off("no watermark is drawn", "Remove it."),
}
