"""Keeps the frozen model of a LoRA in its run, and finds it again.

The run holds hard links to the model's files. They take no room, and outlast the files' removal, move or replacement.
"""

import dataclasses
import filecmp
import logging
import os
import shutil
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import flush_to_disk, write_json
from mindone_opensora.base.waiting import doing
from mindone_opensora.config.diffusion import StartConfig
from mindone_opensora.weights import run
from mindone_opensora.weights.containers import INDEX_SUFFIX, WEIGHT_SUFFIXES, needed_shards
from mindone_opensora.weights.formats import Fields
from mindone_opensora.weights.hubs import is_hub_name
from mindone_opensora.weights.lora import is_base_of, layers_of, sampled_digest
from mindone_opensora.weights.sources import open_weights
from mindone_opensora.weights.store import Weights

log = logging.getLogger(__name__)

_OURS = ".kept"  # an empty file, without which a folder is the user's
_NAME_IT = "Name the model in ckpt_path or pretrained_model_path; sampling then takes the LoRA as lora_path."


def open_base(
    config: Fields, origin: str, layers: Callable[[Weights], Sequence[str]], remedy: str = _NAME_IT
) -> Weights:
    """Open the very weights that a LoRA was trained on. `layers` names those that it adapts in a model."""
    recorded = config.get("base_model")
    if not isinstance(recorded, str):
        raise UserError(f"The LoRA {origin} does not say which model it belongs to.", remedy)
    copies = (str(config.get("kept_base", "")), str(run.retired_path(Path(recorded))))
    for source in (*filter(os.path.exists, copies), recorded):
        try:
            base = open_weights(source, ema=config.get("base_ema") is not False)
        except UserError as error:
            problem = error.message
            continue
        if is_base_of(base, config, layers(base)):
            return dataclasses.replace(base, origin=recorded)
        problem = f"{source} holds other weights than those that it was trained on."
    raise UserError(f"The model of the LoRA {origin} cannot be opened: {problem}", remedy)


def base_of_run(found: run.Checkpoint, options: StartConfig) -> Weights:
    """The model under a LoRA that is resumed or evaluated. The options may name a new place for it."""
    config, layers = found.config, layers_of(found.record["objectives"][found.main_network]["shapes"])
    folder, before = run.base_folder(config.get("expert")), found.record["config"]["model"]
    remedy = f"Put its model back at {config['base_model']}, or make {folder} in its run a link to that model."
    if options.pretrained_model_path in (None, before["pretrained_model_path"], before.get("pretrained_model_path_2")):
        try:
            return open_base(config, str(found.path), lambda _: layers, remedy)
        except UserError as error:
            with suppress(UserError):  # a relative path may have moved along with the run
                if is_base_of(base := open_weights(options.source() or ""), config, layers):
                    return base
            raise error from None
    base = open_weights(str(options.pretrained_model_path))
    if not is_base_of(base, config, layers):
        raise UserError(
            f"This LoRA run began on other weights than {base.origin} holds.",
            f"Unset pretrained_model_path, or name the weights that were at {config['base_model']}.",
        )
    return base


def _files_of(base: Weights) -> dict[str, Path]:
    """By the names under which a folder of them opens as `base` did."""
    files = {path.name: path for path in base.files}
    folder = base.files[0].parent
    if (folder / run.RECORD).is_file():
        return files | {run.RECORD: folder / run.RECORD}
    for index in sorted(folder.glob(f"*{INDEX_SUFFIX}")):
        with suppress(UserError):  # then it is not this model's
            if needed_shards(index).keys() == files.keys():
                return files | {f"model.safetensors{INDEX_SUFFIX}": index}
    return {name if name.endswith(WEIGHT_SUFFIXES) else f"{name}.bin": path for name, path in files.items()}


def _link(source: Path, target: Path) -> bool:
    """A link has its file's permissions, so one that more can read than the umask allows is not made."""
    if source.stat().st_mode & ~target.parent.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
        return False
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system, one without links, or another user's file
        return False
    return True


def _link_or_copy(source: Path, target: Path, neighbours: Sequence[Path]) -> None:
    """Runs that lie side by side share one copy."""
    twins = (folder / target.name for folder in neighbours if os.access(folder / target.name, os.R_OK))
    if _link(source, target) or any(filecmp.cmp(source, twin, False) and _link(twin, target) for twin in twins):
        return
    log.info("Copying %s (%.1f GB) into the run, as it cannot be linked there.", source, source.stat().st_size / 1e9)
    shutil.copyfile(source, target)
    flush_to_disk(target)


def _is_elsewhere(base: Weights, kept: Path) -> bool:
    """Whether it is local, and not in this run yet. The hub keeps its own models."""
    return not is_hub_name(base.origin) and base.files[0].parent.resolve() != kept.resolve()


def keep(base: Weights, output: Path, expert: str | None = None) -> None:
    """Put the model into the run, in place of any that is there."""
    kept = output / run.base_folder(expert)
    if not _is_elsewhere(base, kept):
        return
    if kept.exists() and not kept.is_symlink() and not (kept / _OURS).exists():
        raise UserError(f"{kept} is in the way of the LoRA's model.", "Move it, or choose another output_path.")
    staging, replaced = (run.unfinished_path(output, name) for name in (kept.name, f"replaced-{kept.name}"))
    try:
        staging.mkdir(parents=True)
        (staging / _OURS).touch()
        neighbours = sorted(output.resolve().parent.glob(f"*/{run.LORA_BASE}*"))
        with doing("Keeping the frozen model"):
            for name, source in (files := _files_of(base)).items():
                _link_or_copy(source, staging / name, neighbours)
        if base.config and run.RECORD not in files:
            write_json(staging / "config.json", base.config)
        if sampled_digest(open_weights(staging, ema=base.ema is not False)) != sampled_digest(base):
            raise UserError(f"{base.origin} changed while it was read.", "Start the run again.")
        flush_to_disk(staging)
        if kept.is_symlink():
            kept.unlink()
        elif kept.exists():
            kept.rename(replaced)
        staging.rename(kept)
        flush_to_disk(output)
    except OSError as error:
        raise UserError(
            f"Cannot keep the LoRA's model {base.origin} in {kept}: {error.strerror}.",
            "Make room, or put output_path on the model's file system, where a link takes none.",
        ) from error
    finally:
        for folder in (staging, replaced):
            shutil.rmtree(folder, ignore_errors=True)


def as_kept(base: Weights, output: Path, expert: str | None = None) -> Weights:
    """The same weights from the files that `keep` has put into the run, which nobody else prunes or replaces."""
    if not _is_elsewhere(base, folder := output / run.base_folder(expert)):
        return base
    kept = open_weights(folder, ema=base.ema is not False)
    return dataclasses.replace(kept, origin=base.origin, ema=base.ema)
