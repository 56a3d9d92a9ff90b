"""Every registered family has every feature. Select one with `-k NAME`."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from mindone_opensora import UserError, load_model, read_clip
from mindone_opensora.backend import standins
from mindone_opensora.base.registry import FAMILIES
from mindone_opensora.commands.convert import convert
from mindone_opensora.commands.dry_run import dry_run
from mindone_opensora.commands.train import train
from mindone_opensora.config.buckets import BatchShape
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from mindone_opensora.training.objectives.objective import open_objective
from mindone_opensora.weights.identify import identify
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.run import checkpoint_path
from mindone_opensora.weights.sources import open_weights
from tests.conformance.cases import FAST, INT8, LATENTS, OFFLOADED, SHARED, SIZE, SPARSE, Case, is_diffusion, is_staged
from tests.distributed.jobs import (
    MIDWAY,
    PLUGIN,
    STEPS,
    TABLE,
    TOLERANCE,
    alone,
    assert_equivalent,
    assert_identical,
    assert_same_state,
    environment,
    logged,
    mpirun,
    state_of,
)
from tests.no_zeros import no_zeros
from tests.virtual_card.cards import assert_follows, cards, latents_in, needs_the_card, relative_error

slow = pytest.mark.slow


def each(names, in_ci=None):
    cases = []
    for name in names:
        marks = [] if in_ci is None or name in in_ci else [pytest.mark.long]
        cases.append(pytest.param(name, marks=[pytest.mark.xdist_group(f"family-{name}"), *marks]))
    return pytest.mark.parametrize("case", cases, indirect=True)


every_family = each(FAMILIES.names())
every_diffusion_family = each(filter(is_diffusion, FAMILIES.names()))
# CI has time for the ranks, the dry run and the card of one family. Open-Sora 1.2 has tests of its own for them.
every_family_in_time = each(FAMILIES.names(), in_ci=["wan"])
every_diffusion_family_in_time = each(filter(is_diffusion, FAMILIES.names()), in_ci=["wan"])


@pytest.fixture(scope="session")
def cases():
    return {}


@pytest.fixture
def case(request, cases, tmp_path_factory):
    if request.param not in cases:
        cases[request.param] = Case(request.param, tmp_path_factory.mktemp(request.param))
    return cases[request.param]


def test_a_family_from_outside_the_package_is_registered_and_short():
    assert set(FAMILIES.names()) > set(FAMILIES.built_in)
    assert sum(len(path.read_text().splitlines()) for path in PLUGIN.glob("*/*.*") if path.is_file()) < 140


@slow
@every_family
def test_help_config_errors_and_scan_need_no_mindspore(case, tmp_path):
    (tmp_path / "mindspore.py").write_text("raise SystemExit('MindSpore was imported')")
    variables = environment()
    variables["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{variables['PYTHONPATH']}"
    config = case.file(tmp_path / "config.yaml")
    for words, status in ((["train", "--help"], 0), (["train", "--seed", "-1"], 2), (["scan", TABLE], 0)):
        command = [sys.executable, "-m", "mindone_opensora", *words, "-c", config]
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr


@pytest.mark.slow
@every_family
def test_plan_counts_what_the_settings_change(case, script, tmp_path):
    large = {
        "bucket_config": None,
        "image_size": [1024, 1024],
        "num_frames": 17,
        "batch_size": 16,
        "use_recompute": True,
    }
    config = case.file(tmp_path / "config.yaml", **large, **case.cached)

    def peak(flags):
        return json.loads(script("plan", f"--json {flags} -c", config).out)["buckets"][0]["peak_gib"]

    assert 0 < peak("") < peak("--batch_size 32")
    assert peak("") < peak("--use_recompute False")
    assert not case.is_diffusion or peak("--sequence_parallel_shards 4") < peak("") / 2


@slow
@every_family
def test_it_trains(case):
    whole = case.alone / "whole"
    assert logged(whole, "step") == list(range(1, STEPS + 1)) and not any(logged(whole, "skipped"))
    assert all(norm > 0 for norm in logged(whole, "grad_norm") if norm is not None)
    assert np.abs(state_of(whole, STEPS)["weights"] - state_of(whole, MIDWAY)["weights"]).max() > 5 * TOLERANCE
    assert min(logged(whole, "tokens_per_s")) > 0 and all(logged(whole, "tflops")) == case.is_diffusion
    # An update logs its last batch's bucket. An earlier batch of images shows in its count of samples.
    assert not case.is_diffusion or len(set(zip(logged(whole, "bucket"), logged(whole, "samples"), strict=True))) >= 3


@slow
@every_family
def test_it_resumes_bit_for_bit_and_validation_changes_nothing(case):
    resumed = case.alone / "resumed"
    assert_identical(resumed, case.alone / "whole", first=MIDWAY + 1)
    scores = read_metrics(resumed / VALIDATION_FILE)
    assert [entry.pop("step") for entry in scores] == [MIDWAY + 1, STEPS]
    rested = logged(resumed, "loss")[-1] is None  # while a discriminator had its turn
    assert (scores[0] == scores[1]) == rested and np.isfinite(list(scores[0].values())).all()
    if case.is_diffusion:
        assert read_clip(resumed / f"previews/step-{STEPS:08d}/000.mp4").shape == (*SIZE, 3)


@slow
@every_family_in_time
def test_two_ranks_with_zero_3_and_recomputation_make_the_same_run(case):
    """Those of a diffusion family also share each sample, and read a cache where the single process had encoders."""
    assert not case.is_diffusion or case.alone.report("cache")["result"]["latents_written"] > 0
    assert_equivalent(case.ranks / "split", case.alone / "whole")


@slow
@every_family
def test_an_export_reloads_with_the_averaged_weights(case):
    run = case.alone / "whole"
    assert identify(open_weights(case.export))[0] == identify(open_weights(run))[0]
    averaged, plain = (open_weights(run, ema=ema) for ema in (True, False))
    loaded = {name: value.asnumpy() for name, value in load_model(case.export).parameters_dict().items()}
    assert loaded.keys() == averaged.shapes.keys()
    assert all(np.array_equal(loaded[name], averaged.read(name)) for name in loaded)
    assert not all(np.array_equal(loaded[name], plain.read(name)) for name in loaded)


@slow
@every_diffusion_family
def test_a_lora_holds_only_adapters_and_merges_at_a_strength(case, tmp_path):
    convert(str(case.alone / "lora"), tmp_path / "lora")
    adapters, base = open_weights(case.alone / "lora"), open_weights(case.alone / "whole")
    merged = open_model(case.alone / "whole", tmp_path / "lora", 0.5)
    layers = {name.partition(".lora_")[0] for name in adapters.shapes}
    changed = {name for name in base.shapes if not np.array_equal(merged.read(name), base.read(name))}
    assert all(".lora_" in name for name in adapters.shapes) and changed <= {f"{layer}.weight" for layer in layers}
    assert len(changed) >= len(layers) / 2
    for layer in layers:
        change = 0.5 * 6 / 2 * adapters.read(f"{layer}.lora_B.weight") @ adapters.read(f"{layer}.lora_A.weight")
        np.testing.assert_allclose(merged.read(f"{layer}.weight") - base.read(f"{layer}.weight"), change, atol=1e-7)


@slow
@every_diffusion_family
def test_a_lora_resumes_bit_for_bit_from_the_cache_alone(case):
    assert_identical(case.alone / "lora-resumed", case.alone / "lora", first=MIDWAY + 1)


@slow
@every_diffusion_family_in_time
def test_a_cache_in_half_precision_changes_the_loss_by_under_a_thousandth(case):
    change = np.abs(np.divide(logged(case.half / "whole", "loss"), logged(case.alone / "whole", "loss")) - 1).max()
    print(f"{case.name}: the loss changes by at most {change:.1e}")
    assert 0 < change < 1e-3


@slow
@pytest.mark.long
@every_diffusion_family
def test_a_saved_lora_goes_on_with_datasets_masks_and_preservation(case):
    job, model = case.continued, case.alone / "whole"
    assert_identical(job / "resumed", job / "whole", first=MIDWAY + 1)
    assert min(logged(job / "whole", "preservation")) > 0 and min(logged(job / "whole", "grad_norm")) > 0
    assert logged(job / "black", "grad_norm") == [0] * STEPS
    saved, again = open_model(model, max((case.alone / "lora" / "loras").iterdir())), open_model(job / "black")
    assert all(np.allclose(saved.read(name), again.read(name), rtol=0, atol=1e-7) for name in saved.shapes)
    assert not all(np.allclose(open_weights(model).read(name), saved.read(name), 0, 1e-6) for name in saved.shapes)


@slow
@pytest.mark.long
@every_diffusion_family
def test_evaluate_finds_the_losses_that_the_run_validated(case, script, tmp_path):
    with no_zeros():  # it draws the run's starting weights again
        script("evaluate", "--output_path", tmp_path, case.alone / "resumed")
    start, *others = sorted(
        json.loads((tmp_path / "evaluation.json").read_text())["results"], key=lambda each: each["step"]
    )
    during = {entry["step"]: entry["val_loss"] for entry in read_metrics(case.alone / "resumed" / VALIDATION_FILE)}
    assert {each["step"]: each["loss"] for each in others} == pytest.approx(during, rel=1e-4)
    assert start["loss"] != others[-1]["loss"] and read_clip(tmp_path / start["samples"][0]["file"]).shape == (*SIZE, 3)


def require_a_flow(case):
    if not open_objective(case.config()).model.is_flow():
        pytest.skip("it is no flow")


@slow
@pytest.mark.long
@every_diffusion_family
def test_a_flow_is_distilled_resumes_in_a_cycle_and_knows_its_steps(case):
    require_a_flow(case)
    job = case.distilled
    assert_identical(job / "resumed", job / "whole", first=MIDWAY + 1)
    assert [bool(norm) for norm in logged(job / "whole", "grad_norm")] == [False, True, False, True, False]
    record = json.loads((job / "sample" / "000-a.json").read_text())
    assert (record["sigmas"], record["guidance"]) == (pytest.approx([1, 10 / 11, 5 / 7]), 1)


@slow
@pytest.mark.long
@every_diffusion_family
def test_two_ranks_distil_the_same_student(case):
    require_a_flow(case)
    expected, job = case.distilled / "whole", case.job("distilled-by-two")
    case.train(job, "zero", **case.student() | {"gradient_accumulation_steps": 1}, zero_stage=2)
    case.train(job, "sequence", **case.student(), zero_stage=3, use_recompute=True, sequence_parallel_shards=2)
    job.run(mpirun(2))
    for name in ("zero", "sequence"):
        assert_equivalent(job / name, expected)


@slow
@pytest.mark.long
@needs_the_card
@every_diffusion_family
def test_on_the_virtual_card_the_students_and_the_critics_gradients_follow_the_cpu(case):
    require_a_flow(case)
    expected, job = case.distilled / "whole", case.job("distilled-on-a-card")
    case.train(job, "whole", **case.student(), device_target="Ascend", use_recompute=True)
    assert_follows(job.run(cards(1)) / "whole", expected)


@slow
@every_diffusion_family
def test_a_lora_refuses_to_go_on_from_other_weights(case, tmp_path):
    convert(str(case.alone / "whole"), tmp_path / "other", ema=False)
    changes = {"pretrained_model_path": str(tmp_path / "other"), "output_path": str(tmp_path / "out")}
    with pytest.raises(UserError, match="began on other weights"):
        train(case.config(**case.lora() | changes, resume=str(checkpoint_path(case.alone / "lora", MIDWAY))))


@slow
@every_diffusion_family_in_time
def test_a_lora_on_a_model_that_two_ranks_divide_is_the_same_run(case):
    assert_equivalent(case.ranks / "lora", case.alone / "lora")


@slow
@every_diffusion_family
def test_a_video_is_the_same_in_a_batch_and_alone(case):
    folder = case.alone / "sample"
    assert [read_clip(path).shape for path in folder.glob("*.mp4")] == [(*SIZE, 3)] * 2
    assert [json.loads(path.read_text())["computed_steps"] for path in folder.glob("*.json")] == [5, 5]
    one_by_one, together = latents_in(case.alone / "plain"), latents_in(folder)
    assert relative_error(together, one_by_one) < 10 * TOLERANCE < relative_error(*one_by_one)


@slow
@every_diffusion_family
def test_a_video_is_changed_as_far_as_its_strength_says(case):
    """The network is untrained, so noise that is added stays."""
    source = open_objective(case.config()).model.vae.encode(read_clip(case.video))
    kept, changed, new = (np.std(latents_in(case.alone / name) - source) for name in ("kept", "changed", "plain"))
    assert kept < 0.3 * min(changed, new) and changed != new
    records = (json.loads((case.alone / name / "000-a.json").read_text()) for name in ("kept", "changed"))
    assert [(each["computed_steps"], each["video"]) for each in records] == [(1, "video.mkv"), (10, "video.mkv")]


@slow
@every_diffusion_family_in_time
def test_two_ranks_with_split_guidance_make_the_same_fast_videos(case):
    expected = latents_in(case.alone / "fast")
    np.testing.assert_allclose(latents_in(case.ranks / "halves"), expected, atol=TOLERANCE * np.abs(expected).max())
    assert json.loads((case.ranks / "halves" / "000-a.json").read_text())["computed_steps"] == 15


@slow
@pytest.mark.long
@every_diffusion_family
def test_two_ranks_share_the_tiles_of_decoding(case):
    if "enable_tiling" not in open_objective(case.config()).model.sampling_options:
        pytest.skip("its VAE has no tiles to share")
    one, two = case.job("tiles"), case.job("shared-tiles")
    settings = FAST | {"use_vae_decode": True, "captions": ["a"], "num_frames": 1, "image_size": [272, 416]}
    case.sample(one, "whole", case.export, **settings, enable_tiling=False)
    case.sample(one, "tiled", case.export, **settings, enable_tiling=True)
    case.sample(two, "tiled", case.export, **settings, enable_tiling=True, split_guidance=True)
    one.run(alone)
    two.run(mpirun(2))
    whole, tiled, shared = (
        read_clip(folder / "000-a.png").astype(int) for folder in (one / "whole", one / "tiled", two / "tiled")
    )
    assert np.abs(shared - tiled).max() <= 1 < np.abs(whole - tiled).max()


@slow
@every_diffusion_family_in_time
def test_its_export_on_two_sequence_ranks_samples_what_its_run_does(case):
    expected = latents_in(case.alone / "sample")
    np.testing.assert_allclose(latents_in(case.ranks / "sample"), expected, atol=TOLERANCE * np.abs(expected).max())


@slow
@every_family_in_time
@pytest.mark.skipif(bool(standins.obstacle()), reason=str(standins.obstacle()))
def test_the_dry_run_compiles_it_for_8_cards(case):
    shards = 2 if case.is_diffusion else 1
    config = case.config(zero_stage=3, use_recompute=True, sequence_parallel_shards=shards, **case.cached)
    shapes = [BatchShape(2, *SIZE), BatchShape(3, 1, 32, 32)] if case.is_diffusion else config.data.batch_shapes()[0][1]
    report = dry_run(config, shapes, ranks=8)
    assert report.peak_gib > 0 and {"AllGather", "ReduceScatter"} <= report.kernels.keys()
    assert any(kernel.startswith("FlashAttentionScoreGrad") for kernel in report.kernels)
    assert ("AllToAll" in report.kernels) == case.is_diffusion


@slow
@needs_the_card
@every_family
def test_on_the_virtual_card_in_bf16_each_gradient_follows_the_cpu(case):
    expected = case.alone / "whole"
    assert_follows(case.card / "whole", expected)
    assert set(logged(case.card / "whole", "device")) == {"virtual card"}


@slow
@needs_the_card
@every_family
def test_on_the_virtual_card_a_planted_fault_is_caught(case):
    expected = case.alone / "whole"
    assert logged(case.card / "faulty", "loss")[0] == pytest.approx(logged(case.card / "whole", "loss")[0], rel=1e-3)
    with pytest.raises(AssertionError, match="wrong gradients"):
        assert_follows(case.card / "faulty", expected)


@slow
@needs_the_card
@every_diffusion_family_in_time
def test_on_the_virtual_card_it_samples_what_the_cpu_does(case):
    for name in ("sample", "fast"):
        assert relative_error(latents_in(case.card_samples / name), latents_in(case.alone / name)) < 0.05
    folder = case.card_samples / "sample"
    assert [read_clip(path).shape for path in folder.glob("*.mp4")] == [(*SIZE, 3)] * 2
    assert json.loads((folder / "000-a.json").read_text())["device"] == "virtual card"
    assert "(virtual card)" in (folder / "index.html").read_text()


@slow
@needs_the_card
@every_diffusion_family_in_time
def test_two_virtual_cards_follow_one_and_the_cpu(case):
    on_the_cpu = case.alone / "whole"
    for split in ("zero", "sequence"):
        assert_follows(case.two_cards / split, case.card / "whole", loss=0.005, norm=0.02)
        assert_follows(case.two_cards / split, on_the_cpu)


every_staged_family = each(filter(is_staged, FAMILIES.names()))
every_staged_family_in_time = each(filter(is_staged, FAMILIES.names()), in_ci=["wan"])


@slow
@every_diffusion_family_in_time
def test_int8_changes_samples_and_a_loras_gradients_a_little(case):
    assert (
        10 * TOLERANCE < relative_error(latents_in(case.shortcuts / "int8"), latents_in(case.alone / "sample")) < 0.05
    )
    assert logged(case.shortcuts / "int8-lora", "loss") != logged(case.alone / "lora", "loss")
    assert_follows(case.shortcuts / "int8-lora", case.alone / "lora")


@slow
@every_staged_family_in_time
def test_sparse_attention_changes_samples_and_offloading_changes_nothing(case):
    assert (
        10 * TOLERANCE < relative_error(latents_in(case.shortcuts / "sparse"), latents_in(case.alone / "sample")) < 0.5
    )
    assert_equivalent(offloaded := case.shortcuts / "offloaded", case.alone / "lora")
    assert np.isfinite(read_metrics(offloaded / VALIDATION_FILE)[-1]["val_loss"])
    assert read_clip(offloaded / f"previews/step-{STEPS:08d}/000.mp4").shape == (*SIZE, 3)


@slow
@pytest.mark.long
@every_staged_family
def test_evaluate_offloads_as_the_run_did(case, script, tmp_path):
    with no_zeros():
        printed = script("evaluate", "--max_checkpoints 1 --output_path", tmp_path, case.shortcuts / "offloaded")
    last = max(json.loads((tmp_path / "evaluation.json").read_text())["results"], key=lambda each: each["step"])
    assert last["loss"] == pytest.approx(
        read_metrics(case.shortcuts / "offloaded" / VALIDATION_FILE)[-1]["val_loss"], 1e-4
    )
    assert "Compiling a block" in printed.err


@slow
@pytest.mark.long
@every_staged_family
def test_two_ranks_that_share_a_sample_take_the_same_shortcuts(case):
    one, job = case.shortcuts, case.job("shared-shortcuts")
    case.sample(job, "sparse", case.export, **SPARSE, **SHARED)
    case.train(job, "offloaded", **case.lora(), **OFFLOADED, **SHARED, zero_stage=3)
    case.train(job, "int8", **case.lora() | {"gradient_accumulation_steps": 1}, **OFFLOADED, **INT8, zero_stage=3)
    job.run(mpirun(2))
    assert relative_error(latents_in(job / "sparse"), latents_in(one / "sparse")) < 10 * TOLERANCE
    shared, whole = (read_clip(each / "sparse" / "000-a.mp4").astype(int) for each in (job, one))
    assert np.abs(shared - whole).mean() < 0.5
    assert_equivalent(job / "offloaded", case.alone / "lora")
    assert_follows(job / "int8", one / "int8-lora", loss=1e-4, norm=1e-3)


@slow
@pytest.mark.long
@needs_the_card
@every_staged_family
def test_on_the_virtual_card_offloading_changes_no_bit_and_the_shortcuts_follow_the_cpu(case):
    cpu, job, lora = case.shortcuts, case.job("shortcuts-on-a-card"), case.lora() | {"device_target": "Ascend"}
    case.train(job, "plain", **lora | {"use_ema": True}, use_recompute=True)
    case.train(job, "offloaded", **lora | {"use_ema": True}, **OFFLOADED)
    # At rank 2 the gradient of one matrix all but cancels, and bf16 alone moves what is left by 12%.
    rounded, on_the_cpu = INT8 | {"lora_rank": 8, "use_recompute": True}, case.job("int8-on-the-cpu")
    case.train(job, "int8", **lora | rounded)
    case.train(on_the_cpu, "int8", **case.lora() | rounded)
    case.sample(job, "sparse", case.export, device_target="Ascend", **LATENTS, **SPARSE, **INT8)
    job.run(cards(1))
    assert "keeping attention's output in 100%" in job.said("offloaded")
    assert_same_state(state_of(job / "offloaded", STEPS), state_of(job / "plain", STEPS))
    assert logged(job / "offloaded", "loss") == pytest.approx(logged(job / "plain", "loss"), rel=1e-6)
    assert_follows(job / "int8", on_the_cpu.run(alone) / "int8")
    assert relative_error(latents_in(job / "sparse"), latents_in(cpu / "sparse")) < 0.05


@slow
@pytest.mark.long
@every_staged_family
def test_offloading_serves_a_student_and_its_critic(case):
    require_a_flow(case)
    expected, job = case.distilled / "whole", case.job("distilled-and-offloaded")
    case.train(job, "whole", **case.student(), **OFFLOADED)
    assert_equivalent(job.run(alone) / "whole", expected)
