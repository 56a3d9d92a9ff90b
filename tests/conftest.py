import gc
import logging
import os
import re
import signal
from importlib import import_module

import pytest

from tests import shares
from tests.flags import overridden
from tests.object_storage import proxy, storage  # noqa: F401
from tests.reference_cases import IN_BF16

os.environ.setdefault("GLOG_v", "3")
os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX2")  # or a test of `bench` would lift it for all tests after it


def pytest_addoption(parser):
    parser.addoption("--share", metavar="COMMIT", help="of the long tests, run only the share that this text chooses")


def pytest_configure():
    """A shell starts a background job with SIGINT ignored, and the programs that tests interrupt would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share compiled graphs or launched jobs go to one worker. CI runs the longest jobs by turns."""
    for item in items:
        # Open-Sora 1.1 shares all but its block and its loss with 1.2, and those have parity cases.
        is_twin = item.name.endswith("[opensora-v1-1]") and item.path.parent.name == "conformance"
        is_twin = is_twin and not re.search("gradient|planted_fault|lora_resumes", item.name)
        if {"four_ranks", "further_stages"} & set(item.fixturenames) or (is_twin and item.get_closest_marker("slow")):
            item.add_marker(pytest.mark.long)
        shares_jobs = item.path.parent.name == "distributed" and item.path.stem != "test_signals"
        if not item.get_closest_marker("xdist_group"):
            group = "ranks" if shares_jobs else f"{item.path.parent.name}-{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))
    if commit := config.getoption("share"):
        shares.take(config, items, commit)


@pytest.fixture(scope="session", autouse=True)
def private_probe_memory(tmp_path_factory):
    """Keeps the sizes of temporary clips out of the user's cache folder, and leaves downloaded models in it."""
    user_cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(user_cache, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def all_cores():
    """Otherwise the first config that a worker happens to start would decide its threads."""
    from mindone_opensora.backend import cpu

    cpu.configure(None)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """MindSpore collects garbage before every compilation, which should not walk what earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def graph_mode():
    from mindone_opensora.backend import device
    from mindone_opensora.config.schema import RuntimeConfig

    device.start(RuntimeConfig(device_target="Ascend" if IN_BF16 else "CPU"))


@pytest.fixture
def script(capsys, monkeypatch):
    """Runs a script, or a command of `mindone-opensora`, in this process. Only the first text is split into words."""
    from mindone_opensora.cli import main
    from mindone_opensora.cli.legacy import scripts

    log = logging.getLogger("mindone_opensora")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", log.propagate)
    level = log.level

    def call(name, line="", *whole, status=0):
        arguments = [*line.split(), *map(str, whole)]
        with monkeypatch.context() as patch:
            if name == "plan":  # it would ask the hub for the sizes of released weights
                import_module("huggingface_hub.constants")  # which reads the variable once, and for all later tests
                patch.setenv("HF_HUB_OFFLINE", os.environ.get("HF_HUB_OFFLINE", "1"))
            result = (
                scripts.main(name, arguments) if name in scripts.SCRIPTS else main.main(overridden([name, *arguments]))
            )
        printed = capsys.readouterr()
        assert result == status, printed.err
        return printed

    yield call
    log.setLevel(level)
