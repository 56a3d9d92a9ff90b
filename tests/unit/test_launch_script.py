"""scripts/launch.sh, with stand-ins for the launchers that note how they were called."""

import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import yaml

from mindone_opensora.parallel.launcher import msrun_variables

SCRIPTS = Path(__file__).parents[2] / "scripts"
RECORDER = f"""#!{sys.executable}
import json, os, sys
json.dump([sys.argv[1:], dict(os.environ)], open("called.json", "w"))
sys.exit(int(os.environ.get("STATUS", 0)))
"""
# Python loads this as it starts. It notes each lookup, and fails as many as UNKNOWN_FOR says.
NAME_SERVICE = """import os, pathlib, socket

def look_up(name, *arguments):
    notes = pathlib.Path(__file__).with_name("lookups")
    with notes.open("a") as file:
        print(name, file=file)
    if len(notes.read_text().split()) <= int(os.environ.get("UNKNOWN_FOR", 0)):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
    return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", 0))]

socket.getaddrinfo = look_up
"""
AWKWARD = ["a b", "$(touch x); `touch y`", "*", "", 'it\'s "so"', "line\nbreak", "--nodes=3", "海边"]
MODELARTS = {"MA_NUM_HOSTS": "2", "MA_NUM_GPUS": "8", "VC_TASK_INDEX": "1", "VC_WORKER_HOSTS": "a.job,b.job"}
OF_LIBRARIES = """MODELSCOPE_CACHE MODELSCOPE_API_TOKEN HF_TOKEN HUGGINGFACE_HUB_CACHE HUGGING_FACE_HUB_TOKEN
    https_proxy HTTP_PROXY no_proxy ALL_PROXY SSL_CERT_FILE REQUESTS_CA_BUNDLE WANDB_API_KEY SWANLAB_MODE
    OPENSORA_SWANLAB_PYTHON OMP_NUM_THREADS ONEDNN_MAX_CPU_ISA TOKENIZERS_PARALLELISM TE_PARALLEL_COMPILER
    AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY AWS_ENDPOINT_URL FSSPEC_S3_ENDPOINT_URL CAPTION_API_KEY"""
SLURM = {"SLURM_JOB_NODELIST": "n[1-3]", "SLURM_NODEID": "2", "SLURM_JOB_ID": "70123"}


@pytest.fixture
def launch(tmp_path):
    programs = dict.fromkeys(("msrun", "mpirun", "mindone-opensora"), RECORDER)
    programs["scontrol"] = "#!/bin/sh\nprintf 'n1\\nn2\\nn3\\n'\n"
    programs["sitecustomize.py"] = NAME_SERVICE
    (tmp_path / "bin").mkdir()
    for name, text in programs.items():
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.defpath])

    def run(*words, script="launch.sh", **variables):
        variables |= {"PATH": path, "PYTHONPATH": str(tmp_path / "bin")}
        done = subprocess.run([SCRIPTS / script, *words], cwd=tmp_path, env=variables, capture_output=True, text=True)
        lookups = tmp_path / "bin/lookups"
        done.lookups = lookups.read_text().split() if lookups.exists() else []
        if (tmp_path / "called.json").exists():
            done.words, done.variables = json.loads((tmp_path / "called.json").read_text())
        return done

    return run


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        (["--master_port", "9"], {"ASCEND_RT_VISIBLE_DEVICES": "4,5,6"}, (3, 3, 0, "127.0.0.1", 9)),
        (["--nodes=4", "--node_rank=3", "--ranks_per_node=2", "--master_addr=m"], {}, (8, 2, 3, "m", 8118)),
        ([], MODELARTS, (16, 8, 1, "a.job", 8118)),
        (["--ranks_per_node=4", "--master_addr=m"], MODELARTS, (8, 4, 1, "m", 8118)),
        (["--ranks_per_node=8"], {"VC_TASK_INDEX": "0", "VC_WORKER_HOSTS": "a,b,c"}, (24, 8, 0, "a", 8118)),
        (["--ranks_per_node=8"], SLURM, (24, 8, 2, "n1", 20123)),
    ],
)
def test_the_topology_comes_from_flags_or_the_platform(launch, flags, variables, expected):
    names = ("worker_num", "local_worker_num", "node_rank", "master_addr", "master_port")
    words = launch(*flags, "python", "a.py", **variables).words
    assert words[:5] == [f"--{name}={value}" for name, value in zip(names, expected, strict=True)]


def test_mpirun_gets_the_hosts_and_the_variables(launch):
    given = {"HCCL_IF_IP": "this node's", "MS_WORKER_IP": "too", "HCCL_SOCKET_IFNAME": "eth", "HOSTNAME": "a"}
    done = launch("--launcher=mpirun", "--hosts=a,b", "--ranks_per_node=8", "a.py", **given)
    assert done.words[:4] == ["-n", "16", "--host", "a:8,b:8"] and done.words[-2:] == ["python", "a.py"]
    assert {*given, "HCCL_CONNECT_TIMEOUT"} & set(done.words) == {"HCCL_SOCKET_IFNAME", "HCCL_CONNECT_TIMEOUT"}


def test_mpirun_passes_on_what_the_product_and_its_libraries_read_by_name_alone(launch):
    source = "".join(path.read_text(encoding="utf-8") for path in (SCRIPTS.parent / "mindone_opensora").rglob("*.py"))
    ours = set(re.findall(r'(?:environ(?:\.get\(|\.setdefault\(|\[)|_VARIABLE = (?:"\S+", )?)"([A-Z]\w+)"', source))
    assert {"OPENSORA_HUB", "XDG_CACHE_HOME"} <= ours
    set_by_the_launcher = ("OMPI_", "MS_SCHED_", "RANK_ID", "MINDONE_OPENSORA_PULSE")
    names = {name for name in ours if not name.startswith(set_by_the_launcher)} | set(OF_LIBRARIES.split())
    done = launch("--launcher=mpirun", "--hosts=a,b", "--ranks_per_node=1", "a.py", **dict.fromkeys(names, "secret"))
    assert not names - {name for flag, name in pairwise(done.words) if flag == "-x"}
    assert "secret" not in " ".join(done.words)


@pytest.mark.parametrize("left_over", [{}, {"MS_SCHED_HOST": "old", "MS_SCHED_PORT": "1"}])
def test_under_mpirun_only_cpu_ranks_learn_of_a_scheduler(launch, left_over):
    done = launch("--launcher=mpirun", "--hosts=a,b", "--ranks_per_node=1", "--master_port=9", "a.py", **left_over)
    assert not [name for name in done.variables if name.startswith("MS_SCHED")]
    sent = {name: done.variables[name] for flag, name in pairwise(done.words) if flag == "-x"}
    on_cpu = msrun_variables(sent | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"})
    assert (on_cpu["MS_SCHED_HOST"], on_cpu["MS_SCHED_PORT"]) == ("a", "9")


@pytest.mark.parametrize("launcher", ["msrun", "mpirun"])
def test_arguments_stay_text(launch, tmp_path, launcher):
    done = launch("--launcher", launcher, "--ranks_per_node=1", "--log_dir", AWKWARD[1], "mindone-opensora", *AWKWARD)
    assert done.words[-len(AWKWARD) - 1 :] == ["mindone-opensora", *AWKWARD]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bin", "called.json"]


def test_msrun_is_given_a_python_command_that_starts_any_program(launch):
    words = launch("--ranks_per_node=1", "printf", "%s|", "a b", "c").words
    assert subprocess.check_output([sys.executable, *words[words.index("python") + 1 :]]) == b"a b|c|"


def test_the_users_variables_win(launch):
    variables = launch("--ranks_per_node=1", "a.py", HCCL_CONNECT_TIMEOUT="7", RANK_TABLE_FILE="mine").variables
    assert (variables["HCCL_CONNECT_TIMEOUT"], variables["RANK_TABLE_FILE"]) == ("7", "mine")
    assert variables["MS_ASCEND_CHECK_OVERFLOW_MODE"] == "INFNAN_MODE"
    assert "RANK_TABLE_FILE" not in launch("a.py", RANK_TABLE_FILE="theirs", **MODELARTS).variables


@pytest.mark.parametrize("launcher", ["msrun", "mpirun"])
@pytest.mark.parametrize(("given", "seconds"), [({}, "6000"), ({"HCCL_EXEC_TIMEOUT": "0"}, "0")])
def test_cards_wait_long_for_a_slow_rank(launch, launcher, given, seconds):
    done = launch("--launcher", launcher, "--ranks_per_node=2", "a.py", **given)
    assert done.variables.get("HCCL_EXEC_TIMEOUT") == seconds


def test_of_modelarts_starts_for_each_card_only_a_nodes_first_launches(launch):
    platform = MODELARTS | {"RANK_TABLE_FILE": "theirs", "RANK_SIZE": "16"}
    other = launch("a.py", **platform, RANK_ID="11", ASCEND_DEVICE_ID="3")
    assert other.returncode == 0 and "card 0" in other.stderr and not hasattr(other, "words")
    first = launch("a.py", **platform, RANK_ID="8", ASCEND_DEVICE_ID="0")
    assert first.words[:3] == ["--worker_num=16", "--local_worker_num=8", "--node_rank=1"]
    assert not first.variables.keys() & {"RANK_TABLE_FILE", "RANK_SIZE", "RANK_ID", "ASCEND_DEVICE_ID"}


def test_a_node_waits_for_the_first_hosts_name(launch):
    done = launch("a.py", **MODELARTS, UNKNOWN_FOR="2")
    assert done.lookups == ["a.job"] * 4 and done.stderr.count("Waiting up to 600 s for the name a.job") == 1
    assert done.returncode == 0 and "--master_addr=a.job" in done.words


def test_the_wait_for_a_name_ends(launch):
    done = launch("--host_timeout=1", "a.py", **MODELARTS, UNKNOWN_FOR="100")
    assert done.returncode == 2 and "a.job did not resolve in 1 s" in done.stderr and not hasattr(done, "words")


@pytest.mark.parametrize("flags", [["--print"], ["--nodes=1"], ["--launcher=mpirun", "--node_rank=0"]])
def test_no_name_is_awaited_that_the_launch_does_not_need(launch, flags):
    done = launch(*flags, "a.py", **MODELARTS, UNKNOWN_FOR="100")
    assert done.returncode == 0 and "Waiting" not in done.stderr


def test_a_failure_ends_with_its_status_and_its_cause(launch, tmp_path):
    (tmp_path / "worker_3.log").write_text("Device: CPU\nerror: Out of memory.\n")
    done = launch("--ranks_per_node=4", "--log_dir=.", "a.py", STATUS="1")
    assert done.returncode == 1 and done.stderr.endswith("worker_3.log:error: Out of memory.\n")


def test_print_starts_nothing(launch):
    done = launch("--print", "--ranks_per_node=2", "a.py")
    assert "msrun --worker_num=2" in done.stdout and not hasattr(done, "words")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--ranks_per_node=2"], "no command"),
        (["--ranks_per_node"], "needs a value"),
        (["--ranks=2", "a.py"], "--ranks is unknown"),
        (["--launcher=srun", "a.py"], "msrun or mpirun"),
        (["--ranks_per_node=a[$(touch x)]", "a.py"], "whole number"),
        (["--ranks_per_node=1", "--host_timeout=soon", "a.py"], "--host_timeout must be a whole number"),
        (["--ranks_per_node=1", "--max_restarts=-1", "a.py"], "--max_restarts must be a whole number"),
        (["--ranks_per_node=1", "--stuck_after=1m", "a.py"], "--stuck_after must be a whole number"),
        (["--ranks_per_node=1", "no-such-program"], "was not found"),
        (["--ranks_per_node=1", "--nodes=2", "--master_addr=m", "a.py"], "--node_rank"),
        (["--ranks_per_node=1", "--nodes=2", "--node_rank=0", "a.py"], "--master_addr"),
        (["--ranks_per_node=1", "--hosts=a,b", "--node_rank=2", "a.py"], "counted from 0"),
        (["--ranks_per_node=1", "--hosts=a,b", "--node_rank=1", "--launcher=mpirun", "a.py"], "first node only"),
        (["--ranks_per_node=1", "--launcher=mpirun", "a.py", ":"], "another command"),
    ],
)
def test_mistakes_are_explained_and_start_nothing(launch, words, message):
    done = launch(*words)
    assert done.returncode == 2 and message in done.stderr and not hasattr(done, "words")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_stage_script_gives_a_valid_command_line(launch, capsys, stage):
    from mindone_opensora.cli.main import main

    words = launch("my clips.csv", "start", "out", "--seed", "3", script=f"cluster/stage{stage}.sh", **MODELARTS).words
    assert main([*words[words.index("mindone-opensora") + 1 :], "--print_config"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    assert (config["data"]["csv_path"], config["model"]["pretrained_model_path"]) == ("my clips.csv", "start")
    assert [config["run"][key] for key in ("output_path", "resume", "seed")] == ["out", "auto", 3]


def test_jobs_that_start_in_the_same_second_keep_their_own_logs(launch, tmp_path):
    (tmp_path / "bin/date").write_text("#!/bin/sh\necho 20260101-120000\n")
    (tmp_path / "bin/date").chmod(0o755)
    jobs = [launch("--ranks_per_node=2", f"--master_port={port}", "a.py").words for port in (9, 10)]
    assert len({word for words in jobs for word in words if word.startswith("--log_dir=logs/")}) == 2
