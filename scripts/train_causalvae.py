"""Train Open-Sora-Plan's CausalVAE. Takes its trainer's options: see --help and docs/autoencoders.md."""

import sys

from mindone_opensora.cli.legacy.scripts import main

if __name__ == "__main__":
    sys.exit(main("scripts/train_causalvae.py"))
