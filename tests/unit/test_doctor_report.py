"""`doctor --json` is a report that can be sent to strangers, whatever has happened."""

import getpass
import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from mindone_opensora.commands.diagnosis.report import anonymous
from tests.distributed.jobs import HANG_SECONDS, LAUNCH, ROOT, environment

DOCTOR = [sys.executable, "-m", "mindone_opensora", "doctor", "--json", "--device_target", "CPU"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("cannot open /home/ann/run/x.so: denied", "cannot open <hidden> denied"),
        ("The weights 'my secret/film one' do not exist.", "The weights <hidden> do not exist."),
        ("no such run. Did you mean 'secret'?", "no such run. "),
        ("rank 3 at 192.0.2.7:8118 or 2001:db8::7 left", "rank 3 at <hidden> or <hidden> left"),
        ("worker-3.example.org and node7:8118 are down", "<hidden> and <hidden> are down"),
        ("reading secret.ckpt for ann@node", "reading <hidden> for <hidden>"),
        ("The folder Secret Film is empty", "The folder <hidden> is empty"),
        ("peer7 has left", "<hidden> has left"),
        ("EZ1001 in CANN 9.1.0, at /build/ops/kernel.cc:85", "EZ1001 in CANN 9.1.0, at kernel.cc:85"),
    ],
)
def test_errors_lose_what_is_private_and_keep_the_rest(text, left, monkeypatch):
    monkeypatch.setenv("VC_WORKER_HOSTS", "peer6,peer7")
    assert anonymous(text, ["Secret Film"]) == left


def test_errors_lose_this_host_and_its_user(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "atlas7.example.org")
    monkeypatch.setattr(getpass, "getuser", lambda: "ann")
    assert anonymous("ann cannot use atlas7") == "<hidden> cannot use <hidden>"


def parsed(output):
    """The whole of standard output is the report."""
    private = rf"[/\\]|secret|\b({re.escape(socket.gethostname())}|{re.escape(getpass.getuser())})\b"
    assert not re.search(private, output), output
    report = json.loads(output)
    assert report["format"] == 1 and report["versions"]["mindspore"] and report["seconds"] >= 0
    return report


def reported(folder, *arguments, status):
    done = subprocess.run([*DOCTOR, *arguments], cwd=folder, env=environment(), capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return parsed(done.stdout), done.stderr


def test_a_config_that_cannot_be_read_is_reported(tmp_path):
    report, printed = reported(tmp_path, "-c", "secret", status=2)
    (check,) = report["checks"]
    assert (report["passed"], check["name"], check["error"]) == (False, "start", "UserError")
    assert "secret" in printed


@pytest.mark.slow
def test_a_job_is_reported_with_its_weights_and_one_failure_hides_no_other_check(tmp_path):
    (tmp_path / "secret-model").symlink_to(ROOT / "tests/pipelines/wan")
    (tmp_path / "secret-vae").mkdir()
    (tmp_path / "secret.yaml").write_text("base: wan/2.1-t2v-1.3b-lora\nmodel: {vae_checkpoint: secret-vae}")
    report, printed = reported(tmp_path, "-c", "secret.yaml", "--model_path", "secret-model", status=1)
    text, vae, block = report["checks"]
    assert (text["name"], text["passed"], text["weights"]) == ("text encoder", True, {"text encoder": "given"})
    assert (vae["name"], vae["passed"], vae["error"], block["name"]) == ("VAE", False, "UserError", "block")
    assert not report["passed"] and report["settings"]["family"] == "wan" and text["seconds"] > 0
    assert re.search(r"ok    text encoder.*weights of .*text_encoder", printed) and "secret-vae" in printed


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGINT], ids=["crash", "stop"])
def test_a_crash_or_a_stop_is_reported_with_the_check_that_was_running(number, tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(DOCTOR, cwd=tmp_path, env=environment(), **pipes) as process:
        next(line for line in process.stderr if line.startswith("Compiling"))
        (checker,) = psutil.Process(process.pid).children()
        (checker if number == signal.SIGSEGV else process).send_signal(number)
        report = parsed(process.communicate()[0])
    (check,) = report["checks"]
    assert (check["name"], check["passed"], check["error"]) == ("training step", False, number.name)
    assert process.returncode == 128 + number and not checker.is_running()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("launcher", ["msrun", "mpirun"])
def test_several_ranks_give_one_report(launcher, tmp_path):
    command = [LAUNCH, "--launcher", launcher, "--ranks_per_node", "2", *DOCTOR]
    done = subprocess.run(
        command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=HANG_SECONDS
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (report,) = [parsed(line) for line in done.stdout.splitlines() if line.startswith("{")]
    checks = {(check["rank"], check["name"]) for check in report["checks"]}
    assert report["passed"] and checks == {(rank, name) for rank in (0, 1) for name in ("collectives", "training step")}
