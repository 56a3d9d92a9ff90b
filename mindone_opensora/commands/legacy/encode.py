"""Writes embeddings and latents as the old port's .npz files."""

import logging
from itertools import islice
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError, listing, overflow_remedy
from mindone_opensora.base.places import Stored, as_place
from mindone_opensora.commands.shares import all_ranks, own_share
from mindone_opensora.config.tools import EmbedConfig, EncodeConfig, EncodingConfig
from mindone_opensora.data.captions import clean_caption
from mindone_opensora.data.dataset import Dataset
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.old_caches import prompt_stem, stored_path, write_arrays
from mindone_opensora.data.table import read_table
from mindone_opensora.data.text_files import printable
from mindone_opensora.encoders import tokenizer
from mindone_opensora.encoders.frame_autoencoder import FrameAutoencoder, FrameCodec
from mindone_opensora.encoders.text import TextEncoder, pad_embeddings
from mindone_opensora.media.source import BadClip
from mindone_opensora.media.transforms import fit_frames
from mindone_opensora.media.video import open_clip
from mindone_opensora.modeling.autoencoder import open_vae
from mindone_opensora.sampling.prompts import read_prompts

log = logging.getLogger(__name__)


def _table_folder(csv_path: str) -> Path:
    if not isinstance(table := as_place(csv_path), Path):
        raise UserError("The files cannot be written beside a table in object storage.", "Pass --output_path.")
    return table if table.is_dir() else table.parent


def _captions(config: EmbedConfig, folder: Path) -> dict[Path, str]:
    table = read_table(config.table.as_data(), with_details=False)
    texts: dict[Path, str] = {}
    for row, (name, caption) in enumerate(zip(table.names, table.captions, strict=True), 1):
        if fault := table.faults.get(row - 1):
            log.warning("Leaving out %s: %s.", printable(name), printable(fault))
        elif not (name and caption):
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
    folder = Path(settings.output_path or (_table_folder(csv_path) if csv_path else "samples/t5_embed")).expanduser()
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


def _targets(dataset: Dataset, folder: Path) -> dict[Path, Stored]:
    """The clip of each file to write."""
    if dataset.cuts:
        raise UserError(
            f"{dataset.name(min(dataset.cuts))!r} is a part of a file, and this script stores whole ones.",
            "Use `mindone-opensora cache`, or remove the columns of ranges.",
        )
    clips: dict[Path, Stored] = {}
    for number, name in enumerate(dataset.names):
        path, clip = stored_path(folder, name), dataset.path(number)
        if clips.setdefault(path, clip) != clip:
            raise UserError(
                f"{clips[path]} and {clip} would share {path}.", "Rename one of them, or use `mindone-opensora cache`."
            )
    return clips


def _encode_clip(clip: Stored, path: Path, codec: FrameCodec, settings: EncodingConfig) -> None:
    source = open_clip(clip)
    indices = range(0, source.num_frames, settings.frame_stride)
    frames, parts = iter(source.frames(indices)), []
    for start in range(0, len(indices), codec.frames_per_call):
        count = min(codec.frames_per_call, len(indices) - start)
        pixels = fit_frames(islice(frames, count), count, settings.image_size, settings.transform_name, source.is_still)
        parts.append(codec.frame_moments(pixels[None])[0].swapaxes(0, 1))
    mean, deviation = np.split(np.concatenate(parts), 2, axis=1)
    if not (np.isfinite(mean).all() and np.isfinite(deviation).all()):
        raise UserError(f"The VAE gave values that are not finite for {clip}.", overflow_remedy("vae_dtype"))
    rate = source.rate(0, source.num_frames - 1) / settings.frame_stride
    write_arrays(path, latent_mean=mean, latent_std=deviation, fps=rate, ori_size=(source.height, source.width))


def encode(config: EncodeConfig) -> None:
    settings, written = config.encoding, 0
    with all_ranks(config) as world:
        dataset = load_dataset(config.table.as_data(), need_captions=False)
        folder = Path(settings.output_path or _table_folder(str(config.table.csv_path))).expanduser()
        vae = open_vae(config.vae, config.runtime.enable_flash_attention)
        if not isinstance(vae, FrameAutoencoder):
            raise UserError(f"{vae.source} has no per-frame stage.", "Use `mindone-opensora cache`.")
        vae.check_size(*settings.image_size)
        kept, failed = 0, []
        for path, clip in own_share(list(_targets(dataset, folder).items()), world, "clip"):
            if path.exists() and not settings.allow_overwrite:
                kept += 1
                continue
            try:
                _encode_clip(clip, path, vae.codec, settings)
                written += 1
            except BadClip as error:
                failed.append(error)
                log.warning("Leaving out a clip. %s", error.message)
        if failed and not (written or kept):
            raise failed[0]
    log.info("Wrote the latents of %d clip(s) to %s", written, folder)
    if kept:
        log.info("Kept %d file(s) that were there, without checking them; allow_overwrite makes them again.", kept)
