import numpy as np
import pytest

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.tensorfile import BFLOAT16
from mindone_opensora.families.opensora.start import fit_to_model
from mindone_opensora.weights.identify import check_tensors, identify
from mindone_opensora.weights.store import as_weights
from tests import weight_samples as samples
from tests.weight_samples import case_config, formula_weights, manifest, without

TINY, FULL = manifest("stdit3_checkpoint"), manifest("stdit3_xl2")
STATISTICS = ("scale", "shift")
TINY_GROUPS = {"vae_2d": {"norm_num_groups": 4}, "vae_temporal": {"num_groups": 4}}


@pytest.mark.parametrize(
    ("name", "case", "kind", "overrides"),
    [
        ("stdit3_xl2", "stdit3/full_xl2", "STDiT3", {}),
        ("stdit3_checkpoint", "checkpoints/expected", "STDiT3", {}),
        ("stdit3_variant", "stdit3/variant_config", "STDiT3", {"input_sq_size": 256, "class_dropout_prob": 0.0}),
        ("vae_2d_full", "vae/spatial_full", "AutoencoderKL", {}),
        ("vae_v1_2_full", "vae/pipeline_full", "VideoAutoencoderPipeline", {}),
        ("vae_pipeline_tiny", "vae/pipeline_17f", "VideoAutoencoderPipeline", TINY_GROUPS),
    ],
)
def test_the_config_follows_from_the_shapes(name, case, kind, overrides):
    weights = formula_weights(without(manifest(name), *STATISTICS))
    assert identify(weights, overrides) == (kind, case_config(case) | {"architectures": [kind]})


def test_a_temporal_vae_with_other_settings():
    temporal = {f"temporal_vae.{name}": shape for name, shape in manifest("vae_temporal_variant").items()}
    weights = formula_weights(without(manifest("vae_pipeline_tiny"), "temporal_vae", *STATISTICS) | temporal)
    assert identify(weights, TINY_GROUPS)[1]["vae_temporal"] == case_config("vae/temporal_variant")


def test_t5():
    kind, config = identify(formula_weights(samples.t5_shapes()))
    sizes = [config[field] for field in ("num_layers", "d_model", "num_heads", "d_kv", "d_ff", "vocab_size")]
    assert (kind, sizes) == ("T5EncoderModel", [2, 8, 2, 3, 12, 20])


def test_stdit2_is_legacy_unless_its_config_says_otherwise_and_stdit1_is_refused():
    shapes = samples.stdit2_shapes(FULL)
    kind, config = identify(formula_weights(shapes))
    assert (kind, config["depth"], config["qk_norm_legacy"]) == ("STDiT2", 28, True)
    assert identify(formula_weights(shapes, {"qk_norm_legacy": False}))[1]["qk_norm_legacy"] is False
    with pytest.raises(UserError, match=r"Open-Sora 1\.0"):
        identify(
            formula_weights(
                {
                    name: shape
                    for name, shape in shapes.items()
                    if "_temporal" not in name and "t_block_temp" not in name
                }
            )
        )


def test_overrides_come_before_the_config_and_that_before_the_shapes():
    weights = formula_weights(TINY, {"model_type": "STDiT3", "depth": 5, "input_sq_size": 128, "other": "kept"})
    config = identify(weights, {"input_sq_size": 64})[1]
    assert [config[field] for field in ("input_sq_size", "depth", "hidden_size", "other")] == [64, 5, 16, "kept"]


def test_the_hubs_short_config_of_the_vae_is_completed():
    short = {"architectures": ["VideoAutoencoderPipeline"], "vae_2d": {"type": "VideoAutoencoderKL"}}
    config = identify(formula_weights(without(manifest("vae_v1_2_full"), *STATISTICS), short))[1]
    assert config["vae_2d"] == case_config("vae/pipeline_full")["vae_2d"] | short["vae_2d"]


def test_latent_statistics_come_from_their_tensors(caplog):
    released = case_config("vae/pipeline_full")
    stored = {"scale": np.array(released["scale"]).astype(BFLOAT16), "shift": np.array([0.1, 0, 1, 2], np.float32)}
    weights = as_weights("sample", samples.formula_tensors(manifest("vae_v1_2_full")) | samples.lazy(stored))
    config = identify(weights)[1]
    assert (config["scale"], config["shift"]) == (released["scale"], [0.1, 0, 1, 2])
    assert identify(weights, {"shift": [0, 0, 0, 0]})[1]["shift"] == [0, 0, 0, 0]
    assert "shift tensor of sample differs" in caplog.text


@pytest.mark.parametrize(
    ("shapes", "field"),
    [
        (without(manifest("stdit3_variant"), "rope"), "num_heads"),
        (samples.spatial_vae_shapes(), "norm_num_groups"),
        (manifest("vae_pipeline_tiny"), "vae_2d.norm_num_groups"),
    ],
)
def test_what_shapes_cannot_tell_is_asked_for(shapes, field):
    with pytest.raises(UserError, match=f"do not tell {field}.*--config"):
        identify(formula_weights(shapes))


@pytest.mark.parametrize(
    "setting",
    [
        {"depth": "2"},
        {"depth": 10**6},
        {"num_heads": 0},
        {"mlp_ratio": 1e300},
        {"patch_size": [2, 2]},
        {"qk_norm": 1},
        {"mlp_ratio": -1.0},
    ],
)
def test_invalid_settings_are_named(setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} of sample"):
        identify(formula_weights(TINY, setting))


@pytest.mark.parametrize(
    ("shapes", "setting"),
    [
        (TINY, {"mlp_ratio": 1e-9}),
        (samples.t5_shapes(), {"relative_attention_num_buckets": 3}),
        (samples.t5_shapes(), {"relative_attention_max_distance": 8}),
        (manifest("vae_2d_full"), {"block_out_channels": []}),
        (manifest("vae_2d_full"), {"act_fn": "relu"}),
        (manifest("vae_v1_2_full"), {"scale": [1, 1, 1, 0]}),
    ],
)
def test_settings_that_no_network_can_have(shapes, setting):
    with pytest.raises(UserError, match=f"{next(iter(setting))} of sample"):
        identify(formula_weights(shapes, setting))


def test_a_prefix_on_every_name_is_pointed_out():
    prefixed = {f"module.{name}": shape for name, shape in TINY.items()}
    with pytest.raises(UserError, match=r"starts with 'module\.'"):
        identify(formula_weights(prefixed))
    with pytest.raises(UserError, match=r"(?s)Missing \(89\).*Extra \(89\).*starts with 'module\.'"):
        check_tensors(formula_weights(prefixed), TINY)


def test_one_error_lists_all_differences():
    shapes = without(TINY, "rope", "t_block.1.bias") | {"stray": (1,), "scale": (1,), "final_layer.linear.bias": (3,)}
    with pytest.raises(UserError) as caught:
        check_tensors(formula_weights(shapes), TINY, optional=("rope.freqs", "scale"))
    assert caught.value.message.splitlines()[1:] == [
        "  Missing (1): t_block.1.bias.",
        "  Extra (1): stray.",
        "  Misshapen (1): final_layer.linear.bias is (3,) instead of (32,).",
    ]


@pytest.mark.parametrize("expected", [FULL, samples.stdit2_shapes(FULL)], ids=["STDiT3", "STDiT2"])
@pytest.mark.parametrize("multi_scale", [False, True])
def test_a_start_from_pixart_accounts_for_every_tensor(expected, multi_scale):
    shapes = samples.pixart_shapes(FULL) | {"y_embedder.y_embedding": (120, 4096)}
    if multi_scale:
        shapes |= {n: s for n, s in samples.stdit2_shapes(FULL).items() if n.startswith(("csize_", "ar_"))}
    assert identify(formula_weights(shapes))[1]["num_heads"] == 16
    fitted, fresh = fit_to_model(formula_weights(shapes), expected)
    assert fitted.shapes == without(expected, "rope.freqs", *fresh)
    assert not [name for name in fresh if name.startswith(("spatial_", "blocks")) and ".mlp." in name]


@pytest.mark.parametrize("lost", ["blocks.1.mlp.fc1.bias", "blocks.1.", "t_block."])
def test_gaps_in_pixart_are_not_called_fresh(lost):
    fitted, fresh = fit_to_model(formula_weights(without(samples.pixart_shapes(TINY), lost)), TINY)
    with pytest.raises(UserError, match=f"Missing.*{lost}"):
        check_tensors(fitted, TINY, ("rope.freqs", *fresh))


def test_nothing_is_fresh_in_a_video_model():
    weights = formula_weights(without(TINY, "temporal_blocks"))
    assert fit_to_model(weights, TINY) == (weights, [])


@pytest.mark.parametrize(("length", "rows"), [(4, [0, 1, 2, 3]), (8, [0, 1, 2, 3, 4, 5, 5, 5])])
def test_the_null_caption_is_cut_or_repeats_its_last_row(length, rows):
    name, weights = "y_embedder.y_embedding", formula_weights(TINY | {"pos_embed_temporal": (1, 2, 16)})
    fitted, _ = fit_to_model(weights, TINY | {name: (length, 8)})
    assert fitted.shapes == TINY | {name: (length, 8)}
    assert np.array_equal(fitted.read(name), weights.read(name)[rows])
