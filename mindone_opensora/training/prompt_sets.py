"""Prompts as a run's data: read from a file or taken from tables of clips, embedded once, and served in batches."""

import dataclasses
import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import write_text
from mindone_opensora.base.rng import generator
from mindone_opensora.config.diffusion import DiffusionConfig
from mindone_opensora.data.batching import MicroBatch
from mindone_opensora.data.dataset import Dataset, Part
from mindone_opensora.data.loader import LoadedBatch
from mindone_opensora.data.losses import load_training_set
from mindone_opensora.data.trigger import has_placeholder, with_trigger
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.request import REFERENCES, Files, SampleRequest
from mindone_opensora.sampling.prompt_files import prompt_rows
from mindone_opensora.sampling.prompts import references_of, split_json, split_paths
from mindone_opensora.sampling.requests import numbered
from mindone_opensora.training.cached import StoredTexts

log = logging.getLogger(__name__)

HELD_OUT_FILE = "held_out_prompts.jsonl"
_MOST_HELD_OUT = 0.05


@dataclasses.dataclass(frozen=True)
class PromptSet(Dataset):
    """Its clips are the videos that are to be made. A request's number is its row's clip, if it is from `footage`."""

    requests: Sequence[SampleRequest] = ()
    held_out: Sequence[SampleRequest] = ()
    footage: Dataset | None = None

    def with_files(self, request: SampleRequest, model: DiffusionModel, folder: Path) -> SampleRequest:
        """Add what the model's conditions need of the request's clip, which they may write into the folder."""
        if self.footage is None:
            return request
        examples = [each.example(self.footage, request.number, folder, request.number) for each in model.conditions]
        files: Files = {key: own[key] for own in examples for key in own}
        return numbered([request._replace(files=files)])[0]

    def write_held_out(self, model: DiffusionModel, output: Path) -> None:
        """As a file of prompts, which `evaluate` and `sample` read."""
        lines = []
        for request in (self.with_files(each, model, output) for each in self.held_out):
            files = {key: ";".join(str(path.absolute()) for path in paths) for key, paths in request.files.items()}
            strategy = {"mask_strategy": request.strategy} if request.strategy else {}
            lines.append(json.dumps({"prompt": request.prompt, **files, **strategy}) + "\n")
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
        files = {REFERENCES: images} if (images := split_paths(cells.get(REFERENCES, ""))) else {}
        requests.append(SampleRequest(text, (text,), files, cells.get("mask_strategy", "")))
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
    elif data.csv_path or data.datasets:
        footage = load_training_set(config)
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
    plain = type(data)(csv_path=source, **data.model_dump(include={"image_size", "num_frames", "batch_size"}))
    return PromptSet(
        root=Path(),
        names=names,
        captions=[request.prompt for request in requests],
        sizes=np.tile(np.array([data.num_frames, *data.image_size], np.int32), (len(requests), 1)),
        rejected=footage.rejected if footage else [],
        parts=(Part(plain, range(len(requests)), footage.rejected if footage else []),),
        requests=requests,
        held_out=held_out,
        footage=footage,
    )


class PromptLoader:
    """It stands in for the loader of clips, and can tell which batches come next."""

    def __init__(self, prompts: PromptSet, texts: StoredTexts, ahead: int) -> None:
        self.prompts, self.texts, self.ahead = prompts, texts, ahead
        self._waiting: deque[MicroBatch] = deque()

    def _batch(self, micro: MicroBatch) -> LoadedBatch:
        names, captions = ([each[row] for row in micro.clips] for each in (self.prompts.names, self.prompts.captions))
        text = list(map(self.texts.read, captions))
        return LoadedBatch(micro, micro.clips, names, captions, np.zeros(len(names), np.float32), text=text)

    def load(self, micro_batches: Iterable[MicroBatch]) -> Iterator[LoadedBatch]:
        planned = iter(micro_batches)
        self._waiting = deque(islice(planned, self.ahead + 1))
        while self._waiting:
            yield self._batch(self._waiting.popleft())
            self._waiting.extend(islice(planned, 1))

    def load_without(self, micro: MicroBatch, failed: dict[str, str]) -> LoadedBatch:
        """It reads no clips, so none has failed."""
        return self._batch(micro)

    def upcoming(self) -> Iterator[LoadedBatch]:
        return map(self._batch, list(self._waiting))
