"""What to make: each prompt with its texts, references and mask strategy."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.mask_strategy import parse_strategy
from mindone_opensora.config.load import Layer, options_of, resolve
from mindone_opensora.config.sampling import MAX_SAMPLES, ConditioningConfig, SampleConfig, SamplingConfig
from mindone_opensora.data.old_caches import files_in, read_stored_prompt
from mindone_opensora.sampling import prompts
from mindone_opensora.sampling.prompt_files import prompt_rows

log = logging.getLogger(__name__)


class SampleRequest(NamedTuple):
    number: int
    prompt: str  # without its trailing JSON
    repeat: int  # how many before it ask for the same; it chooses the noise
    texts: tuple[str | Path, ...]  # for each loop; a path is a stored embedding
    references: tuple[Path, ...]
    strategy: str


def given_prompts(settings: SamplingConfig) -> Sequence[str | Path]:
    settings.check_complete()
    if not settings.text_embed_folder:
        return prompts.read_prompts(Path(settings.prompt_path)) if settings.prompt_path else settings.captions
    if (settings.aes, settings.flow, settings.camera_motion) != (None, None, None):
        raise UserError("Nothing can be appended to a stored embedding.", "Set aes, flow and camera_motion to None.")
    return files_in(Path(settings.text_embed_folder), "text_embed_folder", (".npz",))


def warn_of_overruled_settings(config: SampleConfig) -> None:
    """A flag goes before the file of prompts, and the old script takes no settings from it."""
    if not (path := config.sampling.prompt_path):
        return
    rows, options, overruled = prompt_rows(Path(path)), options_of(SampleConfig), []
    for name in dict.fromkeys(name for row in rows for name in row.settings):
        value, *others = {row.settings.get(name) for row in rows}
        section = str(options[name].section)
        stated = None if others else getattr(resolve(SampleConfig, [Layer(path, {name: value})]), section)
        if others or getattr(stated, name) != getattr(getattr(config, section), name):
            overruled.append(name)
    if overruled:
        log.warning("%s sets %s, but the command's own values are used.", path, ", ".join(overruled))


def _for_each_prompt(option: str, values: list[str], count: int) -> list[str]:
    if len(values) not in (0, 1, count):
        raise UserError(
            f"{option} has {len(values)} entries for {count} prompt(s).",
            'Give one for all, or one for each; "" stands for none, and ";" joins the parts of one.',
        )
    return values if len(values) == count else (values or [""]) * count


def list_requests(
    settings: SamplingConfig, conditioning: ConditioningConfig, lenient_json: bool
) -> list[SampleRequest]:
    sources = given_prompts(settings)
    if len(sources) * settings.num_samples > MAX_SAMPLES:
        raise UserError(
            f"The job has {len(sources) * settings.num_samples:,} samples, and the limit is {MAX_SAMPLES:,}.",
            "Divide the job.",
        )
    paths = _for_each_prompt("reference_path", conditioning.reference_path, len(sources))
    strategies = _for_each_prompt("mask_strategy", conditioning.mask_strategy, len(sources))
    requests: list[SampleRequest] = []
    asked: Counter[tuple] = Counter()
    for source, path, strategy in zip(sources, paths, strategies, strict=True):
        texts: tuple[str | Path, ...]
        if isinstance(source, Path):
            prompt, texts = prompts.Prompt(read_stored_prompt(source)[0]), (source,) * conditioning.loop
        else:
            prompt = prompts.split_json(source, lenient_json)
            suffixes = (settings.aes, settings.flow, settings.camera_motion)
            texts = tuple(prompts.loop_texts(prompt.text, conditioning.loop, *suffixes))
        names = [name.strip() for name in (prompt.reference_path or path).split(";")]
        references = tuple(Path(name).expanduser() for name in names if name)
        strategy = prompt.mask_strategy or strategy or ("0" if references else "")
        groups = parse_strategy(strategy)
        for index in set(range(len(references))) - {g.reference for g in groups if g.loop < conditioning.loop}:
            log.warning("%s has no effect: the mask strategy %r does not use it.", references[index], strategy)
        earlier = asked[same := (prompt.text, references, strategy)]
        asked[same] += settings.num_samples
        for repeat in range(earlier, asked[same]):
            requests.append(SampleRequest(len(requests), prompt.text, repeat, texts, references, strategy))
    return requests
