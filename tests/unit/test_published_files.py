"""What people publish or send on names no folder, user or password, and still works for the one who made it."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import save_file

from mindone_opensora import UserError
from mindone_opensora.base.files import read_json, write_json
from mindone_opensora.commands.sample import _reserve
from mindone_opensora.reports.evaluation import Result, write_evaluation
from mindone_opensora.sampling.files import read_settings
from mindone_opensora.sampling.generation import Generation
from mindone_opensora.sampling.generator import open_generator
from mindone_opensora.weights import lora
from mindone_opensora.weights.hubs.client import HubError
from mindone_opensora.weights.model import open_model
from mindone_opensora.weights.run import sampling_defaults
from mindone_opensora.weights.sources import open_weights
from tests.unit.test_wan_weights import sample_config

PRIVATE, LAYER = "private client", "blocks.0.attn1.to_q"
PAIR = {f"{LAYER}.lora_A.weight": np.ones((2, 36), np.float32), f"{LAYER}.lora_B.weight": np.ones((36, 2), np.float32)}


@pytest.fixture
def own(tmp_path):
    """A pipeline, and a LoRA and a whole model that were trained from it."""
    folder = tmp_path / PRIVATE
    pipeline = shutil.copytree(Path(__file__).parents[1] / "inputs/pipeline", folder / "pipeline")
    record = {"model_path": str(pipeline), "vae_checkpoint": str(pipeline / "vae"), "fps": 16}
    config = lora.adapter_config(open_weights(pipeline / "transformer"), [LAYER], 2, 2) | {"sampling_defaults": record}
    write_json(folder / "lora/config.json", config)
    save_file(PAIR, folder / "lora/model.safetensors")
    model = shutil.copytree(pipeline / "transformer", folder / "model")
    noted = {"_name_or_path": f"{PRIVATE}/x", "cache_dir": PRIVATE, "more": {"mirror": f"https://me:{PRIVATE}@host"}}
    write_json(model / "config.json", read_json(model / "config.json") | noted | {"sampling_defaults": record})
    return SimpleNamespace(folder=folder, pipeline=pipeline, record=record, lora_config=config)


def assert_clean(path):
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    assert files and not [file for file in files if PRIVATE.encode() in file.read_bytes()]


def as_another_user(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))


@pytest.mark.parametrize("source", ["lora", "model"])
@pytest.mark.parametrize(
    ("target", "layout"),
    [(name, "diffusers") for name in ("out", "out.safetensors", "out.pth", "out.ckpt")]
    + [(name, "original") for name in ("out", "out.safetensors")],
)
def test_an_export_names_no_folder_and_still_finds_its_parts(own, source, target, layout, tmp_path, script):
    script("convert", f"--layout {layout}", own.folder / source, tmp_path / target)
    assert_clean(tmp_path / target)
    exported = open_model(tmp_path / target)
    assert sampling_defaults(exported) == own.record
    assert np.array_equal(exported.read(f"{LAYER}.weight"), open_model(own.folder / source).read(f"{LAYER}.weight"))


def test_another_user_names_their_own_copy(own, tmp_path, script, monkeypatch):
    for name in ("lora", "model"):
        script("convert", "", own.folder / name, tmp_path / f"{name}.safetensors")
    as_another_user(monkeypatch, tmp_path)
    theirs = own.pipeline.rename(tmp_path / "theirs")
    with pytest.raises(UserError, match=r"made with local weights.*ckpt_path"):
        open_model(tmp_path / "lora.safetensors")
    with pytest.raises(UserError, match="Name them in --vae_checkpoint"):
        open_generator(sample_config(ckpt_path=tmp_path / "model.safetensors", model_path=theirs))
    generator = open_generator(sample_config(ckpt_path=theirs, lora_path=tmp_path / "lora.safetensors"))
    assert generator.model.vae.source == str(theirs / "vae")


def test_hub_names_and_the_digest_of_the_base_stay(own, tmp_path, script):
    names = {"base_model": "makers/model/transformer", "sampling_defaults": {"model_path": "modelscope:makers/model"}}
    write_json(own.folder / "lora/config.json", own.lora_config | names)
    script("convert", "", own.folder / "lora", tmp_path / "out.pth")
    assert open_weights(tmp_path / "out.pth").config == own.lora_config | names


def test_a_lora_that_names_its_path_opens_and_checks_its_base(own, tmp_path, caplog):
    note = {"format": 1, "config": own.lora_config, "ema": None}
    tensors = {f"transformer.{name}": values for name, values in PAIR.items()}
    save_file(tensors, tmp_path / "old.safetensors", {"mindone_opensora": json.dumps(note)})
    base = open_weights(own.pipeline / "transformer")
    name = f"{LAYER}.weight"
    np.testing.assert_allclose(open_model(tmp_path / "old.safetensors").read(name), base.read(name) + 2, atol=1e-2)
    save_file({n: base.read(n) * 2 for n in base.shapes}, tmp_path / "other.safetensors")
    assert "other weights" not in caplog.text
    open_model(tmp_path / "other.safetensors", tmp_path / "old.safetensors")
    assert "other weights" in caplog.text


def test_an_exported_tokenizer_does_not_say_where_it_was(own, tmp_path, script):
    settings = {"pad_token": "<pad>", "eos_token": "</s>", "tokenizer_file": None}
    noted = {"name_or_path": PRIVATE, "special_tokens_map_file": str(own.folder), "token": PRIVATE}
    write_json(own.pipeline / "text_encoder/tokenizer_config.json", settings | noted)
    script("convert", "", own.pipeline / "text_encoder", tmp_path / "out")
    assert read_json(tmp_path / "out/tokenizer_config.json") == settings


def test_a_samples_settings_name_no_folder_and_still_lead_to_its_vae(own, tmp_path, monkeypatch):
    prompt, paths = "/a kite/ over/the sea", {"lora_path": own.folder / "lora", "output_path": own.folder / "samples"}
    config = sample_config(ckpt_path=own.pipeline, num_frames=1, **paths)
    config = config.model_copy(update={"sampling": config.sampling.model_copy(update={"captions": [prompt]})})
    generator = open_generator(config)
    generation = Generation(generator, config)
    request = generation.requests[0]._replace(files={"reference_path": (own.folder / "a.png", own.folder / "b.png")})
    path = Path(f"{_reserve(generation, generator.weights, request, tmp_path / 'out', 'job')}.json")
    assert_clean(tmp_path / "out")
    written = read_json(path)
    assert (written["prompt"], written["reference_path"]) == (prompt, "a.png;b.png")
    assert written["config"]["sampling"]["lora_path"] == "lora"
    assert read_settings(path)["vae_checkpoint"] == str(own.pipeline / "vae")
    as_another_user(monkeypatch, tmp_path)
    with pytest.raises(UserError, match="Name them in --vae_checkpoint"):
        open_weights(read_settings(path)["vae_checkpoint"])


def test_pages_name_no_folder(tmp_path, script):
    runs = [tmp_path / PRIVATE / name / "run" for name in ("first", "second")]
    for run in runs:
        run.mkdir(parents=True)
        (run / "metrics.jsonl").write_text('{"step": 1, "loss": 1.0}\n')
        (run / "config.yaml").write_text(f"data:\n  csv_path: {run / run.parent.name}.csv\n")
        skipped = {"step": 1, "clip": str(run / "kite.mp4"), "reason": f"{run / 'kite.mp4'} is damaged"}
        (run / "skipped.jsonl").write_text(json.dumps(skipped) + "\n")
    script("report", "", runs[0], "--output_path", tmp_path / "out/report.html")
    script("report", "", *runs, "--output_path", tmp_path / "out/comparison.html")
    results = [
        Result(str(run), 0, False, 0, [1.0, 2.0], [{"motion": 1, "flicker": 1, "file": "a.mp4"}]) for run in runs
    ]
    write_evaluation(tmp_path, results, {"prompts": [], "val_csv_path": str(runs[0] / "val.csv"), "held_out_clips": 1})
    (tmp_path / "index.html").rename(tmp_path / "out/index.html")
    assert_clean(tmp_path / "out")
    shown = {"report": "kite.mp4 is damaged", "comparison": "second.csv", "index": "second/run"}
    assert all(text in (tmp_path / f"out/{page}.html").read_text() for page, text in shown.items())


def test_an_error_does_not_repeat_a_mirrors_password():
    assert str(HubError("https://me:secret@mirror.invalid/x cannot be reached")).startswith("https://mirror.invalid/x")
