import os
import subprocess
import sys

CONVOLVE = """
import numpy as np
from mindspore import Tensor
from mindone_opensora.backend.kernels import PORTABLE

ones = Tensor(np.ones((8, 8, 3, 3), np.float32))
PORTABLE.convolution(8, (3, 3), (1, 1), ((1, 1), (1, 1)))(ones, ones, None).asnumpy()
"""


def test_convolutions_do_not_fall_to_the_reference_kernel():
    variables = {name: value for name, value in os.environ.items() if "DNN" not in name} | {"DNNL_VERBOSE": "1"}
    done = subprocess.run([sys.executable, "-c", CONVOLVE], env=variables, capture_output=True, text=True, check=True)
    chosen = [line for line in done.stdout.splitlines() if ",convolution," in line]
    assert chosen and not any("ref:" in line for line in chosen)
