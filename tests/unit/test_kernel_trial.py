"""The fast kernels are on only after a trial in another process. All ranks agree, and the verdict is kept."""

import json
import logging
import os
import signal
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora.backend import card, compile_cache, device, fast_kernels, kernels
from mindone_opensora.base.files import write_json
from mindone_opensora.commands.diagnosis import kernel_trial, trial_program, verdicts
from mindone_opensora.commands.diagnosis.job import largest_clip
from mindone_opensora.commands.diagnosis.verdicts import Verdict
from mindone_opensora.config.diffusion import LoraConfig
from mindone_opensora.config.load import Layer, read_layers, resolve, resolve_training
from mindone_opensora.config.sampling import SampleConfig
from mindone_opensora.parallel import watchdog
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import Group
from mindone_opensora.planning.setup import Setup
from mindone_opensora.training.objectives.denoising import Denoising

ROOT = Path(__file__).parents[2]
PASSED = Verdict(True, "they passed")
STAND_IN = """
import os, signal, subprocess, sys, time
from pathlib import Path

from mindone_opensora.base.files import write_json
from mindone_opensora.commands.diagnosis import verdicts
from mindone_opensora.commands.diagnosis.processes import take_request

folder = Path(sys.argv[1])
begin = (folder / verdicts.BEGAN_FAST_KERNELS).touch
answer = lambda reason: write_json(folder / verdicts.VERDICT, {"passed": True, "reason": reason})
exec(take_request(folder)["does"])
"""


def job(name="wan/tiny-t2v", **changes):
    layers = [*read_layers(ROOT / f"configs/{name}.yaml"), Layer("The test", changes)]
    return resolve_training(layers)


@pytest.fixture
def trials(monkeypatch, tmp_path, caplog):
    """Poses as a card. Each trial takes the next verdict from the list that this gives."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(device, "current", lambda: "Ascend")
    monkeypatch.setattr(card, "chip", lambda: "Ascend910B1")
    monkeypatch.setattr(card, "is_910b_or_later", lambda: True)
    monkeypatch.setattr(fast_kernels, "fuses", lambda: True)
    monkeypatch.setattr(kernel_trial, "_reached", {})
    caplog.set_level(logging.INFO, "mindone_opensora")
    coming = []
    monkeypatch.setattr(verdicts, "run_trial", lambda *_: coming.pop(0))
    with fast_kernels.using(None):
        yield coming


def in_a_new_process(config):
    kernel_trial._reached.clear()
    return kernel_trial.for_training(config)


def are_fast():
    chosen = kernels.select("denoiser")
    assert chosen.lenient_attention == (fast_kernels.FLAGS in os.environ) == ("fusable" in repr(chosen))
    return chosen.lenient_attention


def test_they_are_off_until_a_trial_has_passed(trials, caplog):
    assert not are_fast()
    trials.append(PASSED)
    kernel_trial.agree(kernel_trial.for_training(job()))
    assert are_fast() and "Using the fast kernels: they passed." in caplog.messages
    kernel_trial.agree(verdicts.failed("off by 40%"))
    assert not are_fast()
    (warning,) = (record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert warning == "Using the usual kernels: the fast ones failed their trial (off by 40%)."


@pytest.mark.parametrize(
    ("config", "reason"),
    [(job(fast_kernels=False), "is False"), (job(dtype="fp32"), "need bf16"), (job("causalvae/tiny"), "denoisers")],
)
def test_a_job_that_cannot_use_them_pays_for_no_trial(trials, caplog, config, reason):
    kernel_trial.agree(kernel_trial.for_training(config))
    assert not fast_kernels.in_use() and reason in caplog.text and "WARNING" not in caplog.text


@pytest.mark.parametrize("verdict", [PASSED, verdicts.failed("off by 40%")])
def test_a_verdict_is_kept_for_other_jobs_with_the_same_block(trials, verdict):
    trials.append(verdict)
    in_a_new_process(job())
    again = in_a_new_process(job(seed=7, train_steps=3, bucket_config={"64x64": {5: [1.0, 1]}}))
    assert again.passed == verdict.passed and again.is_unexpected != verdict.passed
    assert Path(again.reason.rpartition("kept in ")[2]).is_file()


CHANGES = {
    "MindSpore": lambda patch: patch.setattr(kernel_trial.ms, "__version__", "2.99"),
    "CANN": lambda patch: patch.setattr(card, "cann_version", lambda: "99"),
    "driver": lambda patch: patch.setattr(card, "driver_version", lambda: "99"),
    "code": lambda patch: patch.setattr(card, "source_digest", lambda: "another"),
    "chip": lambda patch: patch.setattr(card, "chip", lambda: "Ascend910B4"),
    "card": lambda patch: patch.setenv("ASCEND_RT_VISIBLE_DEVICES", "5,6"),
    "virtual": lambda patch: patch.setattr(device, "label", lambda: {"device": "virtual card"}),
    "flags": lambda patch: patch.setenv(fast_kernels.FLAGS, "--opt_level=1"),
    "dtype": lambda _: {"dtype": "fp16"},
    "jit_level": lambda _: {"jit_level": "O0"},
    "LoRA": lambda _: {"lora_rank": 4},
    "block": lambda _: {"transformer": job().model.transformer | {"ffn_dim": 256}},
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_holds_for_nothing_else(trials, monkeypatch, change):
    trials += [PASSED, verdicts.failed("this one")]
    assert in_a_new_process(job()).passed
    assert not in_a_new_process(job(**CHANGES[change](monkeypatch) or {})).passed and not trials


def test_a_pipelines_block_is_tried_for_sampling(trials):
    trials.append(PASSED)
    config = resolve(SampleConfig, [Layer("The test", {"ckpt_path": str(ROOT / "tests/pipelines/wan")})])
    assert kernel_trial.for_sampling(config).passed and "kept in" in kernel_trial.for_sampling(config).reason


def test_a_passing_cause_is_no_verdict_and_the_next_job_tries_again(trials):
    trials += [verdicts.undecided("the card is busy"), PASSED]
    assert not kernel_trial.for_training(job()).passed and not kernel_trial.for_training(job()).passed
    assert in_a_new_process(job()).passed


def test_one_cards_pass_does_not_replace_anothers_failure_and_a_damaged_file_is_no_verdict(trials, tmp_path):
    for verdict in (verdicts.failed("there"), PASSED):
        verdicts.keep({}, verdict)
    assert not verdicts.kept({}).passed
    for path in (tmp_path / "cache").rglob("*.json"):
        path.write_text("{")
    assert verdicts.kept({}) is None


def test_a_cache_folder_that_cannot_be_written_stops_no_job(trials, tmp_path, caplog):
    (tmp_path / "cache").touch()
    trials.append(PASSED)
    assert kernel_trial.for_training(job()).passed and "cannot be kept" in caplog.text


@pytest.mark.parametrize("rank", [0, 1, 2])
@pytest.mark.parametrize("other", [verdicts.failed("off by 40%"), verdicts.undecided("busy"), PASSED])
def test_one_ranks_doubt_decides_for_all(trials, monkeypatch, caplog, rank, other):
    of_ranks = [PASSED, PASSED, other]
    monkeypatch.setattr(Exchange, "texts", lambda _, text: list(map(json.dumps, of_ranks)))
    kernel_trial.agree(of_ranks[rank], Group("world", 3, rank))
    assert are_fast() == other.passed and ("on rank 2" in caplog.text) != other.passed


def test_recomputation_is_chosen_for_the_kernels_that_run(trials):
    config = job("opensora-v1-2/tiny", dtype="bf16", cache_folder="unused")
    shape, peaks = largest_clip(config)._replace(height=512, width=512), []
    for verdict in (PASSED, verdicts.failed("")):
        kernel_trial.agree(verdict)
        peaks.append(Denoising(config).memory([shape]).peak_gib(shape, Setup.of(config, 1)))
    assert peaks[1] > peaks[0]


def test_a_graph_that_was_compiled_for_other_kernels_or_another_chip_is_not_reused(trials, tmp_path, monkeypatch):
    reused = []
    for is_fast, chip in ((True, "910B1"), (True, "910B1"), (False, "910B1"), (False, "910ProB")):
        fast_kernels.use(is_fast)
        monkeypatch.setattr(card, "chip", chip.upper)
        monkeypatch.setattr(compile_cache, "_uses", count())
        cache = compile_cache.CompileCache(tmp_path / "graphs", {}, lambda found: reused.append(found) or found)
        with compile_cache.cached_compilation(cache, ()):
            write_json(Path(os.environ["MS_COMPILER_CACHE_PATH"], "graph"), 0)
    assert reused == [False, True, False, False]


@pytest.mark.parametrize(("given", "used"), [("600", "6000"), ("90", "90")])
def test_ranks_wait_for_one_that_is_in_its_trial(trials, monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", {"MS_TOPO_TIMEOUT": given})
    watchdog.prepare_rank()
    assert os.environ["MS_TOPO_TIMEOUT"] == used


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Runs some statements in place of the trial's program."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return lambda does: verdicts.run_trial("stand_in", {"does": does}, 3)


@pytest.mark.parametrize(
    ("does", "is_final", "reason"),
    [
        ("begin(); os.kill(os.getpid(), signal.SIGSEGV)", True, "crashed with SIGSEGV"),
        ("begin(); answer('fine'); os.abort()", True, "crashed with SIGABRT"),
        ("os.kill(os.getpid(), signal.SIGSEGV)", False, "by signal 11"),  # with the usual kernels
        ("begin(); os.kill(os.getpid(), signal.SIGKILL)", False, "by signal 9"),  # as when the host lacks memory
        ("sys.exit('the card is busy')", False, "status 1: the card is busy"),
        ("begin()", False, "status 0"),
    ],
)
def test_only_a_crash_in_the_fast_kernels_is_held_against_them(stand_in, does, is_final, reason):
    verdict = stand_in(does)
    assert (verdict.passed, verdict.is_final) == (False, is_final) and reason in verdict.reason


def test_the_trial_is_no_rank_and_takes_the_ranks_card_and_settings(stand_in, monkeypatch):
    for name in ("MS_ROLE", "MS_SCHED_HOST", "OMPI_COMM_WORLD_SIZE", "RANK_ID", "MS_ALLOC_CONF"):
        monkeypatch.setenv(name, "1")
    verdict = stand_in("answer(' '.join(map('='.join, os.environ.items())))")
    seen = set(verdict.reason.split())
    assert verdict.passed and {"DEVICE_ID=3", "MS_ALLOC_CONF=1"} <= seen
    assert not seen & {"MS_ROLE=1", "MS_SCHED_HOST=1", "OMPI_COMM_WORLD_SIZE=1", "RANK_ID=1"}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except OSError:
        return True


HANGS = "begin(); write_json(Path('ids.json'), [os.getpid(), {}]); time.sleep(600)"


def test_a_trial_that_hangs_is_ended_with_its_children_and_is_no_verdict(stand_in, monkeypatch):
    outcome = verdicts._outcome
    monkeypatch.setattr(verdicts, "TRIAL_SECONDS", 0.1)
    monkeypatch.setattr(verdicts, "_outcome", lambda helper: wait_for(Path("ids.json").exists) or outcome(helper))
    verdict = stand_in(HANGS.format("subprocess.Popen(['sleep', '600']).pid"))
    assert not verdict.passed and not verdict.is_final and "did not end" in verdict.reason
    trial, child = json.loads(Path("ids.json").read_text())
    assert has_ended(trial)
    wait_for(lambda: has_ended(child))


def test_a_trial_does_not_outlive_its_job(stand_in, tmp_path):
    call = f"from {verdicts.__name__} import run_trial; run_trial('stand_in', {{'does': {HANGS.format(0)!r}}}, 0)"
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", call], env=variables) as process:
        wait_for(Path("ids.json").exists)
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: has_ended(json.loads(Path("ids.json").read_text())[0]))


def results(gradient=1.0):
    return {"prediction": np.ones(4), "gradient of to_q.weight": np.full(4, gradient)}


def raising(text):
    raise RuntimeError(text)


@pytest.mark.parametrize(
    ("usual", "fast", "expected", "reason"),
    [
        (1, lambda: results(1.01), (True, True), "off by 1.0%"),
        (1, lambda: results(-1), (False, True), "gradient of to_q.weight was off by 200.0%"),
        (1, lambda: results(np.nan), (False, True), "off by inf"),
        (1, lambda: raising("aclnnFlashAttentionScore failed"), (False, True), "aclnnFlashAttentionScore"),
        (1, lambda: raising("Device(id:0) memory isn't enough"), (False, False), "memory"),
        (np.nan, results, (False, False), "the usual kernels"),
    ],
)
def test_every_run_with_the_fast_kernels_must_match_the_usual_ones(tmp_path, usual, fast, expected, reason):
    runs = [lambda: results(1 if fast_kernels.in_use() else usual), fast]
    verdict = trial_program.compare(runs, "bf16", 4416, tmp_path)
    assert (verdict.passed, verdict.is_final) == expected and reason in verdict.reason


@pytest.mark.parametrize("name", ["wan/tiny-t2v", "cogvideox/tiny-i2v", "opensora-v1-2/tiny", "opensora-v1-1/tiny"])
def test_the_block_gets_thousands_of_tokens_however_small_the_jobs_clips_are(name):
    config = job(name)
    model = Denoising(config).model
    shape = trial_program.trial_shape(model, largest_clip(config))
    frame, clip = (model.activations(each, 1, LoraConfig()).tokens for each in (shape._replace(frames=1), shape))
    assert 2048 < frame <= clip < 12000


def test_a_model_of_one_size_gets_its_tokens_from_more_frames():
    config = job("cogvideox/tiny-i2v", preset="5b-i2v", transformer={}, train_resolution="1x480x720")
    model = Denoising(config).model
    shape = trial_program.trial_shape(model, largest_clip(config))
    assert shape[2:] == (480, 720) and 4096 < model.activations(shape, 1, LoraConfig()).tokens < 8192
