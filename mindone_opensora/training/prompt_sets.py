"""Prompts as a run's data: read from a file, or taken from tables of clips."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import atomic_path, write_text
from mindone_opensora.base.rng import generator
from mindone_opensora.config.data import DataConfig
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.data.dataset import Dataset, Part
from mindone_opensora.data.losses import load_training_set
from mindone_opensora.data.trigger import has_placeholder, with_trigger
from mindone_opensora.data.windows import opening_view
from mindone_opensora.media.source import BadClip
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.request import SampleRequest
from mindone_opensora.sampling.prompt_files import prompt_rows
from mindone_opensora.sampling.prompts import add_suffixes, files_in_cells, references_of, split_json
from mindone_opensora.sampling.requests import numbered

log = logging.getLogger(__name__)

HELD_OUT_FILE = "held_out_prompts.jsonl"
_MOST_HELD_OUT = 0.05


@dataclasses.dataclass(frozen=True)
class PromptSet(Dataset):
    """Its clips are the videos that are to be made. A request's number is its row's clip, if it is from `footage`."""

    requests: Sequence[SampleRequest] = ()
    held_out: Sequence[SampleRequest] = ()
    footage: Dataset | None = None
    data: DataConfig | None = None  # with which that was read
    seed: int = 0

    def with_files(self, request: SampleRequest, model: DiffusionModel, folder: Path) -> SampleRequest:
        """Add what the model's conditions take from the request's clip, which they may write into the folder."""
        if self.footage is None or self.data is None:
            return request
        frames, height, width = self.sizes[0].tolist()
        view = opening_view(self.footage.options_of(request.number, self.data), (frames, height, width))
        draw, files = generator(self.seed, "examples", request.number).random(), dict[str, tuple[Path, ...]]()
        for condition in (each for each in model.conditions if draw < each.example_share):
            files |= condition.example(self.footage, request.number, view, folder, request.number)
        return numbered([request._replace(files=files)])[0]

    def write_held_out(self, model: DiffusionModel, output: Path) -> None:
        """As a file of prompts, which `evaluate` and `sample` read. Its images are copies, so the run may move."""
        lines = []
        for number, request in enumerate(self.held_out):
            try:
                request = self.with_files(request, model, output)
            except BadClip as error:
                log.warning("A held-out prompt is left out: %s", error.message)
                continue
            row = {"prompt": request.prompt} | ({"mask_strategy": request.strategy} if request.strategy else {})
            for key, paths in request.files.items():
                names = [f"held_out/{number}-{key}-{place}{path.suffix}" for place, path in enumerate(paths)]
                for path, name in zip(paths, names, strict=True):
                    with atomic_path(output / name) as temporary:
                        shutil.copyfile(path, temporary)
                row[key] = ";".join(names)
            lines.append(json.dumps(row) + "\n")
        if lines:
            write_text(output / HELD_OUT_FILE, "".join(lines))


def _in_file(path: Path, trigger_word: str | None) -> list[SampleRequest]:
    rows, requests = prompt_rows(path), []
    for row in rows:
        text, cells = split_json(row.text) if '{"' in row.text else (row.text, {})
        cells = references_of(row, path) | cells
        if not text or (has_placeholder(text) and not trigger_word):
            problem = "[trigger], and trigger_word is not set" if text else "no prompt"
            raise UserError(f"Row {row.number} of {path} has {problem}.", "Correct one of them.")
        text = with_trigger(text, trigger_word) if trigger_word else text
        requests.append(SampleRequest(text, (text,), files_in_cells(cells), cells.get("mask_strategy", "")))
    if names := dict.fromkeys(name for row in rows for name in row.settings):
        log.warning("%s sets %s, but a student learns all prompts with the run's settings.", path, ", ".join(names))
    return numbered(requests)


def _held_out(requests: Sequence[SampleRequest], wanted: int, seed: int) -> list[SampleRequest]:
    distinct = list({request.prompt: request for request in requests}.values())
    count = min(wanted, int(_MOST_HELD_OUT * len(distinct)))
    return [distinct[place] for place in generator(seed, "held out").choice(len(distinct), count, replace=False)]


def open_prompt_set(config: DiffusionConfig) -> PromptSet:
    data, options, footage = config.data, config.distillation_options(), None
    if options.prompt_path and (data.csv_path or data.datasets):
        raise UserError("prompt_path and a table of clips would both give the prompts.", "Keep one.")
    if not data.image_size:
        raise UserError("A student learns at one size, and image_size is not set.", "Set image_size and num_frames.")
    if options.prompt_path:
        requests = _in_file(Path(options.prompt_path), data.trigger_word)
        if data.trigger_word:
            log.info("Every prompt gets the trigger word %s, unless you pass --trigger_word None.", data.trigger_word)
    elif data.csv_path or data.datasets:
        footage = load_training_set(config)
        if any(each.repeats != 1 or each.weight != 1 for each in footage.details.values()) or any(
            each.num_repeats or each.loss_weight != 1 for each in data.each_dataset()
        ):
            log.warning("Repeats and weights have no effect: a student learns from each caption alike.")
        captions = ((clip, text) for clip in range(len(footage)) for text in footage.captions_of(clip))
        requests = [SampleRequest(text, (text,), {}, number=clip) for clip, text in captions]
    else:
        raise UserError("There are no prompts to learn from.", "Pass --prompt_path FILE, or a table in --csv_path.")
    held_out = _held_out(requests, options.held_out_prompts, config.run.seed)
    unseen = {request.prompt for request in held_out}
    requests = [request for request in requests if request.prompt not in unseen]
    if held_out:
        log.info("Holding out %d prompt(s) for `evaluate`.", len(held_out))
    if len(requests) < data.batch_size:
        raise UserError(f"There are {len(requests)} prompts, and batch_size is {data.batch_size}.", "Lower it.")
    if footage is None:
        names = [" ".join([each.prompt[:60], *(path.name for path in each.references)]) for each in requests]
    else:
        names = [footage.name(each.number) for each in requests]
    # None of the options that cut clips into windows applies.
    source = options.prompt_path or data.csv_path or "the datasets"
    plain = type(data)(
        csv_path=source, **data.model_dump(include={"image_size", "num_frames", "batch_size", "max_lost_share"})
    )
    return PromptSet(
        root=Path(),
        names=names,
        captions=[add_suffixes(request.prompt, options.aes) for request in requests],
        sizes=np.tile(np.array([data.num_frames, *data.image_size], np.int32), (len(requests), 1)),
        rejected=footage.rejected if footage else [],
        parts=(Part(plain, range(len(requests)), footage.rejected if footage else []),),
        requests=requests,
        held_out=held_out,
        footage=footage,
        data=data,
        seed=config.run.seed,
    )
