"""Store text embeddings. Takes the old port's options: see --help and docs/migration.md."""

import sys

from mindone_opensora.cli.legacy.scripts import main

if __name__ == "__main__":
    sys.exit(main("scripts/infer_t5.py"))
