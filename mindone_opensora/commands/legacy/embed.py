"""infer_t5.py: stores the embeddings of prompts or of a table's captions, as the old port's .npz files."""

import logging
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError, listing, overflow_remedy
from mindone_opensora.commands.shares import all_ranks, own_share
from mindone_opensora.config.tools import EmbedConfig
from mindone_opensora.data.captions import clean_caption
from mindone_opensora.data.old_caches import stored_path
from mindone_opensora.data.prompts import read_prompts
from mindone_opensora.data.stored_prompts import prompt_stem, write_arrays
from mindone_opensora.data.table import read_table
from mindone_opensora.data.text_files import printable
from mindone_opensora.modeling import tokenizer
from mindone_opensora.modeling.encoders import TextEncoder, pad_embeddings

log = logging.getLogger(__name__)


def table_folder(csv_path: str) -> Path:
    table = Path(csv_path).expanduser()
    return table if table.is_dir() else table.parent


def _captions(config: EmbedConfig, folder: Path) -> dict[Path, str]:
    table = read_table(config.table.as_data())
    texts: dict[Path, str] = {}
    for row, (name, caption) in enumerate(zip(table.names, table.captions, strict=True), 1):
        if not (name and caption):
            log.warning("Leaving out %s: it has no path or no caption.", printable(name) or f"row {row}")
        elif texts.setdefault(path := stored_path(folder, name), caption) != caption:
            raise UserError(
                f"Row {row} of {config.table.csv_path} and an earlier one have different captions, but share {path}.",
                "Remove one of them, or use `mindone-opensora cache`.",
            )
    if not texts:
        raise UserError(f"{config.table.csv_path} lists no clip with a caption.", "Add a row for each clip.")
    return texts


def _prompts(config: EmbedConfig, folder: Path) -> dict[Path, str]:
    settings = config.embedding
    prompts = read_prompts(settings.prompt_path, with_references=False) if settings.prompt_path else settings.captions
    texts = {folder / f"{prompt_stem(number, prompt)}.npz": prompt for number, prompt in enumerate(prompts)}
    if others := sorted(path.name for path in folder.glob("*.npz") if path not in texts):
        log.warning("%s holds other embeddings, which sampling will read as well: %s", folder, listing(others))
    return texts


def embed(config: EmbedConfig) -> None:
    settings, csv_path = config.embedding, config.table.csv_path
    if sum(map(bool, (csv_path, settings.prompt_path, settings.captions))) != 1:
        raise UserError("The texts need exactly one source.", "Pass --csv_path, --prompt_path or --captions.")
    folder = Path(settings.output_path or (table_folder(csv_path) if csv_path else "samples/t5_embed")).expanduser()
    texts = _captions(config, folder) if csv_path else _prompts(config, folder)
    paths, length = list(texts), settings.model_max_length
    batches = [paths[start : start + settings.batch_size] for start in range(0, len(paths), settings.batch_size)]
    with all_ranks(config) as world:
        encoder = TextEncoder(config.text, length)
        encoder.check()
        for batch in own_share(batches, world, "batch"):
            padded = pad_embeddings(encoder.embed([texts[path] for path in batch]), length)
            for path, embedding, mask in zip(batch, padded["y"], padded["mask"].astype(np.uint8), strict=True):
                if not np.isfinite(embedding).all():
                    raise UserError(f"T5 gave values that are not finite for {path}.", overflow_remedy("t5_dtype"))
                if csv_path:
                    write_arrays(path, text_emb=embedding[0], mask=mask)
                else:
                    cleaned = clean_caption(texts[path], encoder.cleans, encoder.keeps_words)
                    tokens = tokenizer.tokenize(encoder.vocabulary, [cleaned], length, pad_to_max=True)[0]
                    write_arrays(path, text_emb=embedding, mask=mask[None], tokens=tokens, prompt=texts[path])
    log.info("Wrote %d embedding(s) to %s", len(paths), folder)
