"""One run with all of it: two experts, several datasets, masks, preservation and LoRAs to start from."""

import json
import shutil

import numpy as np
import pytest
from safetensors import safe_open

from mindone_opensora import Pipeline, UserError, read_clip
from mindone_opensora.base.tensorfile import TensorFile
from mindone_opensora.config.sampling import SamplingConfig
from mindone_opensora.sampling.experts import open_experts, with_loras
from mindone_opensora.training.metrics import VALIDATION_FILE, read_metrics
from mindone_opensora.weights.lora.files import read_lora
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.run import checkpoint_path
from mindone_opensora.weights.sources import open_weights
from tests.distributed import jobs
from tests.distributed.jobs import MIDWAY, STEPS, Job, assert_equivalent, assert_identical, logged, state_of
from tests.everyday import odd_lora, pair_of_experts
from tests.unit.test_datasets import fill_folder
from tests.unit.test_loss_masks import save_mask
from tests.virtual_card.cards import assert_follows, cards, needs_the_card

pytestmark = pytest.mark.slow
PROMPTS = "sks a cat --w 32 --h 16 --f 1 --d 7 --s 3 --n b\nsks a kite --w 32 --h 16 --f 1 --d 8 --s 4 --l 2\n"
CPU = {"device_target": "CPU", "cpu_threads": 1}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("everyday")
    pair_of_experts(folder / "pair")
    for name, count in (("subject", 2), ("others", 3)):
        fill_folder(folder / name, [1] * count, f"{name}, a, b {{}}")
    for name, black in (("corner", np.s_[:24, :32]), ("white", np.s_[:0]), ("black", np.s_[:])):
        save_mask(folder / f"{name}.png", black=black)
    for seed, name in enumerate(("kite_high_noise", "kite_low_noise", "style_low_noise")):
        odd_lora(folder / f"{name}.safetensors", seed)
    (folder / "prompts.txt").write_text(PROMPTS)
    return folder


def plain(given):
    settings = CPU | {"family": "wan", "model_path": given / "pair", "image_size": [16, 32], "num_frames": 1}
    settings |= {"train_steps": STEPS, "ckpt_save_steps": MIDWAY, "start_learning_rate": 0.1, "optim_eps": 1e-6}
    return settings | {"cache_folder": given / "cache", "num_parallel_workers": 1, "compile_cache": False}


def everything(given, loras=None):
    subject = {"path": str(given / "subject"), "num_repeats": 2, "tag_shuffles": 2, "weight": 2}
    subject |= {"loss_mask_path": str(given / "corner.png"), "preservation_weight": 1}
    settings = plain(given) | {"datasets": [subject, {"path": str(given / "others"), "is_reg": True}]}
    settings |= {"trigger_word": "sks", "expert": "both", "warmup_steps": 1, "output_name": "kite"}
    settings["initial_lora_path"] = [(loras or given) / f"kite_{side}_noise.safetensors" for side in ("high", "low")]
    return settings | {"base_lora_path": (loras or given) / "style_low_noise.safetensors"}


def judged(given):
    held_out = {"val_csv_path": given / "subject", "val_batches": 1, "num_eval_timesteps": 2, "val_steps": MIDWAY}
    return held_out | {"preview_prompt_path": given / "prompts.txt"}


@pytest.fixture(scope="module")
def done(given, tmp_path_factory):
    """The LoRAs that it starts from are gone afterwards."""
    job = Job(tmp_path_factory.mktemp("runs"))
    loras = shutil.copytree(given, job.folder / "loras", ignore=shutil.ignore_patterns("pair"))
    job.add("whole", "train", everything(given, loras) | judged(given))
    job.add("resumed", "train", everything(given, loras) | {"resume": checkpoint_path(job.folder / "whole", MIDWAY)})
    job.run(jobs.alone)
    shutil.rmtree(loras)
    return job


def previews(run, step):
    return np.stack([read_clip(path) for path in sorted((run / f"previews/step-{step:08d}").glob("*.png"))])


def test_it_resumes_exactly(done):
    assert_identical(done / "resumed", done / "whole", MIDWAY + 1)
    assert logged(done / "resumed", "preservation") == logged(done / "whole", "preservation")[MIDWAY:]
    assert [value is not None for value in logged(done / "whole", "high_loss")] == [True, False, False, False, True]
    assert logged(done / "whole", "lr") == [0.05, 0.05, 0.1, 0.1, 0.1]  # each expert has its own warm-up


def test_the_previews_are_the_files_own_at_first_and_the_runs_in_the_end(done, given, script, tmp_path, graph_mode):
    script(
        "sample",
        "--cpu_threads 1 --prompt_path",
        given / "prompts.txt",
        "--ckpt_path",
        done / "whole",
        "--output_path",
        tmp_path,
    )
    sampled = np.stack([read_clip(path) for path in sorted(tmp_path.glob("*.png"))])
    assert np.abs(sampled.astype(int) - previews(done / "whole", STEPS)).max() <= 1

    loras = [given / f"{name}.safetensors" for name in ("kite_high_noise", "kite_low_noise", "style_low_noise")]
    pipeline = Pipeline.from_pretrained(given / "pair", height=16, width=32, num_frames=1, cpu_threads=1)
    rows = {"sks a cat": {"seed": 7, "sampling_steps": 3, "negative_prompt": "b"}}
    rows["sks a kite"] = {"seed": 8, "sampling_steps": 4, "guidance_scale": 2}

    def gap(lora_path):
        frames = np.stack([pipeline(prompt, lora_path=lora_path, **own) for prompt, own in rows.items()])
        return np.abs(frames.astype(int) - previews(done / "whole", 0)).max()

    assert gap(loras) <= 1 and min(gap(loras[:2]), gap(loras[1:]), gap(loras[::2])) > 5
    assert np.abs(sampled.astype(int) - previews(done / "whole", 0)).max() > 5


def test_each_save_leaves_a_file_for_each_expert_with_the_ranks_that_it_came_with(done, given, script, tmp_path):
    run = done / "whole"
    names = [f"kite-step{step:08d}_{side}_noise.safetensors" for step in (MIDWAY, STEPS) for side in ("high", "low")]
    assert sorted(path.name for path in (run / "loras").iterdir()) == names
    script("convert", "--layout comfyui --dtype bf16", run, tmp_path / "kite.safetensors")
    for side, part in (("high", "transformer"), ("low", "transformer_2")):
        saved, base = run / f"loras/kite-step{STEPS:08d}_{side}_noise.safetensors", given / "pair" / part
        file, converted = TensorFile(saved), TensorFile(tmp_path / f"kite_{side}_noise.safetensors")
        assert {dtype.name for dtype in file.dtypes.values()} == {"bfloat16"}
        assert all(file.read(name).tobytes() == converted.read(name).tobytes() for name in file.shapes)
        before = read_lora(given / f"kite_{side}_noise.safetensors", open_weights(base)).shapes
        assert read_lora(saved, open_weights(base)).shapes.items() - before.items() <= {
            (name, ()) for name in read_lora(saved, open_weights(base)).shapes if name.endswith(".alpha")
        }
        exact, rounded = open_model(base, run / side), open_model(base, saved)
        assert all(np.allclose(exact.read(name), rounded.read(name), atol=5e-3) for name in exact.shapes)
        with safe_open(saved, "numpy") as header:
            notes = header.metadata()
        assert (notes["modelspec.trigger_phrase"], notes["ss_steps"]) == ("sks", str(STEPS))
        assert notes["ss_network_alpha"] == notes["ss_network_dim"]  # the scale is in the matrices
        assert str(given.parent) not in json.dumps(notes)


def placed(**settings):
    config = SamplingConfig(**settings)
    return with_loras(open_experts(config), config)


def test_the_loras_that_it_began_with_are_found_from_another_folder_and_from_a_file(done, tmp_path):
    kept = [sorted(path.name for path in (done / run / "start_loras").iterdir()) for run in ("whole", "resumed")]
    assert kept[0] == kept[1] and len(kept[0]) == 3
    exact, rounded = (
        open_model(done / "resumed" / "low"),
        open_model(max((done / "whole" / "loras").glob("*_low_noise.*"))),
    )
    assert all(np.allclose(exact.read(name), rounded.read(name), atol=5e-3) for name in exact.shapes)


def test_as_a_lora_it_misses_its_base_lora_and_keeps_its_sides(done, given, caplog):
    pair, run = str(given / "pair"), str(done / "whole")
    placed(ckpt_path=run)
    placed(ckpt_path=pair, lora_path=[run, str(given / "style_low_noise.safetensors")])
    assert "on top of" not in caplog.text
    placed(ckpt_path=pair, lora_path=[run])
    assert "style_low_noise.safetensors, which is not given with it" in caplog.text
    with pytest.raises(UserError, match="both for the low-noise expert"):
        placed(ckpt_path=pair, lora_path=[f"{run}/low"], lora_path_2=[f"{run}/high"])


def test_evaluate_scores_each_expert_on_its_side_and_ranks_them_apart(done, script, tmp_path, graph_mode):
    script("evaluate", "--cpu_threads 1 --max_checkpoints 1 --output_path", tmp_path, done / "whole")
    results = json.loads((tmp_path / "evaluation.json").read_text())["results"]
    during = {entry["step"]: entry for entry in read_metrics(done / "whole" / VALIDATION_FILE)}
    assert [(row["expert"], row["rank"]) for row in results] == [("high", 1), ("high", 2), ("low", 1), ("low", 2)]
    for row in results:
        assert row["loss"] == pytest.approx(during[row["step"]][f"val_{row['expert']}_loss"], rel=1e-5)
        frames = np.stack([read_clip(tmp_path / sample["file"]) for sample in row["samples"]])
        assert np.abs(frames.astype(int) - previews(done / "whole", row["step"])).max() <= 1
    assert (tmp_path / "index.html").read_text().count("run-1-step") == 4


@pytest.fixture(scope="module")
def single(given, tmp_path_factory):
    job, own = Job(tmp_path_factory.mktemp("single")), plain(given) | {"csv_path": given / "subject", "lora_rank": 2}
    job.add("high", "train", own | {"expert": "high"} | judged(given) | {"preview_prompt_path": None})
    job.add("low", "train", own | {"expert": "low"} | judged(given) | {"preview_prompt_path": None})
    job.add("both", "train", own | {"expert": "both"} | judged(given) | {"preview_prompt_path": None})
    for name in ("white", "black"):
        job.add(name, "train", own | {"expert": "high", "loss_mask_path": given / f"{name}.png"})
    job.add("preserved", "train", own | {"expert": "high", "trigger_word": "subject", "preservation_weight": 100})
    return job.run(jobs.alone)


@pytest.mark.long
def test_a_white_mask_changes_nothing_and_a_black_one_gives_no_gradient(single):
    assert_equivalent(single / "white", single / "high")
    assert logged(single / "black", "grad_norm") == [0] * STEPS


@pytest.mark.long
def test_the_preserving_loss_begins_at_zero_and_then_steers(single):
    terms, norms = logged(single / "preserved", "preservation"), logged(single / "preserved", "grad_norm")
    assert terms[0] == pytest.approx(0, abs=1e-9) and min(terms[1:]) > 1e-6
    assert norms[0] == pytest.approx(logged(single / "high", "grad_norm")[0], rel=1e-4)
    assert not np.allclose(
        state_of(single / "preserved", STEPS)["weights"], state_of(single / "high", STEPS)["weights"]
    )


@pytest.mark.long
def test_each_of_both_begins_as_a_run_of_its_own_does_and_those_are_not_ranked_together(single, script, tmp_path):
    first = {name: read_metrics(single / name / VALIDATION_FILE)[0] for name in ("high", "low", "both")}
    assert [first["both"][f"val_{side}_loss"] for side in ("high", "low")] == [
        first[side]["val_loss"] for side in ("high", "low")
    ]
    assert logged(single / "both", "loss")[0] == logged(single / "high", "loss")[0]
    script(
        "evaluate", "--max_checkpoints 1 --sampling_steps 2 --output_path", tmp_path, single / "high", single / "low"
    )
    results = json.loads((tmp_path / "evaluation.json").read_text())["results"]
    assert {(row["expert"], row["group"]) for row in results} == {("high", 0), ("low", 1)}


@pytest.fixture(scope="module")
def accumulated(given, tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("accumulated"))
    job.add("run", "train", everything(given) | judged(given) | {"gradient_accumulation_steps": 2})
    return job.run(jobs.alone) / "run"


@pytest.mark.long
@pytest.mark.xdist_group("everyday-ranks")
def test_two_ranks_equal_one(given, accumulated, tmp_path):
    job = Job(tmp_path, ["small_shards"])
    for stage in (1, 3):
        job.add(f"zero{stage}", "train", everything(given) | judged(given) | {"zero_stage": stage})
    job.run(jobs.mpirun(2))
    for stage in (1, 3):
        assert_equivalent(job / f"zero{stage}", accumulated)
        assert np.abs(previews(job / f"zero{stage}", STEPS).astype(int) - previews(accumulated, STEPS)).max() <= 1


@pytest.mark.long
@pytest.mark.xdist_group("everyday-ranks")
@needs_the_card
def test_two_virtual_cards_follow_the_cpu(given, accumulated, tmp_path):
    job, own = Job(tmp_path, ["small_shards"]), {"device_target": "Ascend", "cache_folder": None, "zero_stage": 3}
    job.add("run", "train", everything(given) | judged(given) | own)
    assert_follows(job.run(cards(2)) / "run", accumulated)
    assert np.abs(previews(job / "run", STEPS).astype(int) - previews(accumulated, STEPS)).mean() < 3
