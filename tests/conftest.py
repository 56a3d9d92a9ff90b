import os

import pytest

os.environ.setdefault("GLOG_v", "3")


@pytest.fixture(scope="session")
def graph_mode():
    from mindone_opensora.backend import device
    from mindone_opensora.config.schema import RuntimeConfig

    device.start(RuntimeConfig(device_target="CPU"))
