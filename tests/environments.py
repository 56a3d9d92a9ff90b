"""Further Python environments, for packages that cannot stand beside the tests' own. They are kept in build/."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build/environments"
PIP_INSTALL = ["-m", "pip", "install", "--quiet", "--no-compile"]
# What mindone needs. They are also the oldest tokenizers and huggingface-hub that we accept.
OLDER_LIBRARIES = ("transformers==4.57.1", "tokenizers==0.22.*", "huggingface-hub==0.36.*", "diffusers==0.35.*")
OLDER_LIBRARIES += ("peft==0.17.*", "accelerate==1.10.*")


def _made_once(key, make):
    folder = FOLDER / hashlib.sha256(repr((key, sys.version)).encode()).hexdigest()[:16]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "whole").exists():
            shutil.rmtree(folder, ignore_errors=True)
            make(folder)
            (folder / "whole").touch()
    return folder


def create(folder, *requirements):
    """A new virtual environment with these and what they need. Returns its Python."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", *PIP_INSTALL, *requirements], check=True)
    return folder / "bin/python"


def separate(*requirements):
    """Like `create`, but shared by all tests and runs that ask for the same."""
    return _made_once(("separate", requirements), lambda folder: create(folder, *requirements)) / "bin/python"


def overlay(*requirements):
    """A folder with these packages alone. On PYTHONPATH, they take the place of the installed versions."""

    def install(folder):
        subprocess.run([sys.executable, *PIP_INSTALL, "--no-deps", "--target", folder, *requirements], check=True)

    return _made_once(("overlay", requirements), install)


def conda_package(requirement):
    """A folder with a program from conda-forge in its bin/."""

    def install(folder):
        if not (manager := next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)):
            raise RuntimeError(f"This test needs {requirement}. Install micromamba, which fetches it.")
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run([manager, "create", "--yes", "--quiet", "--prefix", folder, *channel, requirement], check=True)

    return _made_once(("conda", requirement), install)
