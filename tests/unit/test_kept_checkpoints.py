"""What pruning leaves, and who may read it."""

import logging
import os
import shutil
import stat
from itertools import count
from pathlib import Path

import pytest

from mindone_opensora.backend import compile_cache
from mindone_opensora.base.errors import UserError
from mindone_opensora.weights import run
from tests.plain_runs import saved_steps, train_plainly


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("mindone_opensora"), "propagate", True)
    caplog.set_level(logging.INFO, "mindone_opensora")
    return caplog


@pytest.mark.parametrize("umask", [0o077, 0o027, 0o002])
def test_all_that_a_run_writes_holds_to_the_umask(tmp_path, umask):
    previous = os.umask(umask)
    try:
        settings = {"val_csv_path": "held-out.csv", "preview_prompts": ["a kite"], "ckpt_save_steps": 1}
        train_plainly(tmp_path / "run", is_lora=True, **settings)
    finally:
        os.umask(previous)
    for path in (tmp_path / "run", *(tmp_path / "run").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o777 if path.is_dir() else 0o666) & ~umask, path


def test_every_saved_lora_stays_without_its_optimizer_state(tmp_path, said):
    train_plainly(tmp_path / "all", is_lora=True, ckpt_save_epochs=1, train_steps=15, ckpt_max_keep=5)
    train_plainly(output := tmp_path / "run", is_lora=True, ckpt_save_epochs=1, train_steps=15)
    assert saved_steps(output) == [3, 6, 9, 12, 15]
    assert [bool(list(path.glob("optimizer-*"))) for path in run.list_checkpoints(output)] == [0, 0, 1, 1, 1]
    for ours, whole in zip(run.list_checkpoints(output), run.list_checkpoints(tmp_path / "all"), strict=True):
        assert run.open_run(ours).read("w").tolist() == run.open_run(whole).read("w").tolist()
    removals = [line for line in said.messages if line.startswith("Removed")]
    assert len(removals) == 2 and "optimizer" in removals[0] and "step-00000003" in removals[0]


def test_resuming_from_a_pruned_lora_is_refused_for_that_cause(tmp_path):
    train_plainly(output := tmp_path / "run", is_lora=True, ckpt_save_steps=2, ckpt_max_keep=1)
    with pytest.raises(UserError, match=r"step-00000002 .* optimizer state .*ckpt_max_keep"):
        train_plainly(tmp_path / "other", is_lora=True, resume=str(run.checkpoint_path(output, 2)))
    shutil.rmtree(run.checkpoint_path(output, 6))
    with pytest.raises(UserError, match=r"step-00000004 .* optimizer state .*ckpt_max_keep"):
        train_plainly(output, is_lora=True)
    assert saved_steps(output) == [2, 4]


def test_a_removed_checkpoint_is_logged_and_named_as_the_cause(tmp_path, said):
    train_plainly(output := tmp_path / "run", train_steps=2)
    opened, unread = run.open_run(output), run.newest_checkpoint(output)
    train_plainly(output, ckpt_max_keep=1)
    assert any(line.startswith(f"Removed {run.checkpoint_path(output, 2)}") for line in said.messages)
    for use in (lambda: opened.read("w"), lambda: unread.weights(True)):
        with pytest.raises(UserError, match="step-00000002 was removed"):
            use()


def test_the_compile_cache_does_not_inherit_mindspores_private_modes(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "_uses", count())
    previous = os.umask(0o027)
    try:
        with compile_cache.cached_compilation(compile_cache.CompileCache(tmp_path / "kept", {}, bool), []):
            (written := Path(os.environ["MS_COMPILER_CACHE_PATH"])).mkdir(0o700)
            (written / "graph").touch(0o400)
    finally:
        os.umask(previous)
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "kept").rglob("*")) == [0o640, 0o750]
