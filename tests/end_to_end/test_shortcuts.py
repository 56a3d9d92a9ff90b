"""`evaluate` sets int8 and sparse attention beside the exact sampler, on a pipeline that was never trained here."""

import json

import pytest

pytest.importorskip("diffusers")

from mindone_opensora import Pipeline
from mindone_opensora.media import scores
from tests import wan_pipelines

SIZE = {"num_frames": 17, "height": 32, "width": 32, "num_inference_steps": 4, "progress_bar": False}


@pytest.mark.slow
@pytest.mark.long
def test_each_shortcut_is_scored_against_the_exact_video(script, tmp_path, graph_mode):
    wan_pipelines.saved("t2v", model := tmp_path / "model")
    flags = "--int8 True --sparsity 0.64 --dense_share 0.25 --preview_size 17 32 32 --sampling_steps 4 --captions a"
    printed = script("evaluate", f"{flags} --output_path", tmp_path / "page", model)
    results = {
        way["name"]: way["videos"] for way in json.loads((tmp_path / "page/evaluation.json").read_text())["results"]
    }
    assert list(results) == ["exact", "sparse", "int8", "int8-sparse"] and "int8-sparse" in printed.out
    page = (tmp_path / "page/index.html").read_text()
    assert all((tmp_path / "page" / video["file"]).is_file() and video["file"] in page for (video,) in results.values())
    assert len({video["psnr"] for (video,) in results.values()}) == 4

    pipeline = Pipeline.from_pretrained(model)
    exact, sparse = pipeline("a", **SIZE), pipeline("a", **SIZE, sparsity=0.64, dense_share=0.25)
    assert results["sparse"][0]["psnr"] == pytest.approx(scores.psnr(sparse, exact), abs=0.01)
    assert (pipeline("a", **SIZE, sparsity=0.64, dense_share=1) == exact).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--int8 True", "There is no prompt"),
        ("--int8 True --captions a --val_batches 2", "val_batches is set"),
        ("--dense_share 0.5", "there is no sparsity"),
        ("--sparsity 64", "sparsity"),
    ],
)
def test_what_cannot_be_compared_is_refused(flags, message, script, tmp_path):
    assert message in script("evaluate", f"{flags} --output_path", tmp_path, tmp_path / "model", status=2).err
