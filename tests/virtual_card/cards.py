"""Starts commands on virtual cards, and compares their runs with others."""

import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from mindone_opensora.backend import standins
from tests import no_zeros
from tests.distributed.jobs import HANG_SECONDS, ROOT, TABLE, environment, logged, saved_steps, tensors_of
from tests.flags import overridden

TOOL = [sys.executable, str(ROOT / "tools/virtual_card")]
_WITHOUT_TRIAL = ROOT / "tests/virtual_card/without_trial"
_OBSTACLE = standins.obstacle("The virtual card") or (not importlib.util.find_spec("torch") and "It needs PyTorch.")
needs_the_card = pytest.mark.skipif(bool(_OBSTACLE), reason=str(_OBSTACLE))
ON_THE_CARD = [pytest.mark.slow, needs_the_card]
LOSS_TOLERANCE, NORM_TOLERANCE = 0.02, 0.05  # half precision against fp32, at each step
GRADIENT_TOLERANCE = 0.1  # for each parameter
# Rounding flips the slope of an absolute error or a ReLU near zero. PyTorch's bf16 is off by up to 26% in these.
AUTOENCODER_TOLERANCES = {"vae": 0.3, "discriminator": 0.5}
NOISE = 1e-4  # of the median parameter's gradient
# A later group norm all but cancels the gradient of some biases, and not its error. So none counts as less than this.
SMALLEST_IN_A_VAE = 0.03


def run(*words, status=0, **variables):
    """Returns all that the command printed."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    own = next((at for at, word in enumerate(words) if word in ("train", "sample", "reconstruct")), len(words))
    done = subprocess.run(
        [*map(str, words[:own]), *overridden(words[own:])],
        cwd=ROOT,
        env=environment(**variables),
        timeout=HANG_SECONDS,
        **streams,
    )
    assert done.returncode == status, done.stdout[-8000:]
    return done.stdout


def _trial_variables(trial):
    """Unless a test asks for the trial, the fast kernels count as having passed it. So they run, at no cost."""
    return {} if trial else {"PYTHONPATH": f"{environment()['PYTHONPATH']}{os.pathsep}{_WITHOUT_TRIAL}"}


def on_card(*words, trial=False, **options):
    return run(*TOOL, *words, **_trial_variables(trial) | options)


def training(config, output, *more):
    return [*no_zeros.COMMAND, "train", "-c", config, "--csv_path", TABLE, "--output_path", output, *more]


def cards(count, launcher="msrun", *options, trial=False):
    """A launch for `Job.run`."""
    tool = [*TOOL, f"--cards={count}", f"--launcher={launcher}", *options]
    return lambda command: [([*tool, *command], _trial_variables(trial))]


def largest_gap(folder, expected, key):
    """Relative, over the steps that logged the key. Both runs must have logged it at the same steps."""
    values, wanted = (np.array(logged(run, key), float) for run in (folder, expected))
    assert np.array_equal(np.isnan(values), np.isnan(wanted)) and not np.isnan(wanted).all(), key
    return float(np.nanmax(np.abs(values / wanted - 1)))


def gradient_errors(folder, expected):
    """For each parameter, the relative error of Adam's first moment, a mean of its gradients, at the first save."""
    step = min(set(saved_steps(folder)) & set(saved_steps(expected)))
    moments, wanted = (tensors_of(run, step)["exp_avg"] for run in (folder, expected))
    assert moments.keys() == wanted.keys()
    sizes = {key: root_mean_square(values) for key, values in wanted.items()}
    errors = {}
    for (objective, name), size in sizes.items():
        median = np.median([other for key, other in sizes.items() if key[0] == objective and other])
        # Some gradients are zero but for rounding, as that of a bias before a norm. They must stay small.
        scale = size if size > NOISE * median else median
        if objective == "vae":
            scale = max(scale, SMALLEST_IN_A_VAE * median)
        errors[f"{objective}/{name}"] = root_mean_square(moments[objective, name] - wanted[objective, name]) / scale
    return errors


def root_mean_square(values):
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def assert_follows(folder, expected, loss=LOSS_TOLERANCE, norm=NORM_TOLERANCE):
    gaps = [largest_gap(folder, expected, key) for key in ("loss", "grad_norm")]
    errors = gradient_errors(folder, expected)
    worst = max(errors, key=errors.get)
    print(f"{folder.name}: the loss differs by {gaps[0]:.2%} at most, and the gradient's norm by {gaps[1]:.2%}")
    print(f"{folder.name}: the worst parameter's gradient differs by {errors[worst]:.2%}, in {worst}")
    allowed = {name: AUTOENCODER_TOLERANCES.get(name.partition("/")[0], GRADIENT_TOLERANCE) for name in errors}
    wrong = {name: error for name, error in errors.items() if not error <= allowed[name]}
    assert not wrong, f"These parameters have wrong gradients: {wrong}"
    assert gaps[0] <= loss and gaps[1] <= norm, gaps


def latents_in(folder):
    return np.stack([np.load(path) for path in sorted(folder.rglob("*.npy"))])


def relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def probe(name, *arguments, options=(), trial=False):
    """What a function of probes.py returned, and all that it printed."""
    printed = on_card(*options, ROOT / "tests/virtual_card/probes.py", name, *arguments, trial=trial)
    return json.loads(printed.rpartition("\nfound ")[2].splitlines()[0]), printed
