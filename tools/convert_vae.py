"""Convert a per-frame VAE to a .ckpt. Takes the old port's options: see --help and docs/migration.md."""

import sys

from mindone_opensora.cli.legacy.scripts import main

if __name__ == "__main__":
    sys.exit(main("tools/convert_vae.py"))
