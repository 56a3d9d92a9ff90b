"""A program that has used MindSpore in its own way, and whose user presses Ctrl-C: notebook.py MODEL"""

import os
import signal
import sys
import threading
import time

import mindspore as ms
import numpy as np

from mindone_opensora import Pipeline

SMALL = {"num_frames": 1, "height": 16, "width": 16, "num_inference_steps": 3, "progress_bar": False}


def is_interrupted(seconds, work):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        work()
    except KeyboardInterrupt:
        return True
    return False


assert (ms.Tensor([1.0]) + 1).asnumpy() == 2
pipe = Pipeline.from_pretrained(sys.argv[1], keep_text_encoder=True)
ms.set_context(mode=ms.PYNATIVE_MODE)


def endless():
    pipe("a cat", num_samples=1000, **SMALL | {"num_inference_steps": 1000})


survived = [is_interrupted(3, endless)]  # while it compiles
expected = pipe("a cat", **SMALL)
survived.append(is_interrupted(1, endless))
survived.append(is_interrupted(0.2, lambda: time.sleep(60)))  # in the program's own code
assert np.array_equal(pipe("a cat", **SMALL), expected) and ms.get_context("mode") == ms.PYNATIVE_MODE
print("survived", sum(survived))
