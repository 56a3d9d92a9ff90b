"""Train Open-Sora 1.2's VAE. Takes the old port's options: see --help and docs/migration.md."""

import sys

from mindone_opensora.cli.legacy.scripts import main

if __name__ == "__main__":
    sys.exit(main("scripts/train_vae.py"))
