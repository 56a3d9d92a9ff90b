import logging
import os

import pytest

os.environ.setdefault("GLOG_v", "3")


@pytest.fixture(scope="session")
def graph_mode():
    from mindone_opensora.backend import device
    from mindone_opensora.config.schema import RuntimeConfig

    device.start(RuntimeConfig(device_target="CPU"))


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
        result = scripts.main(name, arguments) if name in scripts.SCRIPTS else main.main([name, *arguments])
        printed = capsys.readouterr()
        assert result == status, printed.err
        return printed

    yield call
    log.setLevel(level)
