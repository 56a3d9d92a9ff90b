"""What to make: each prompt with its texts and the files of its conditions."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mindone_opensora.base.errors import UserError
from mindone_opensora.config.load import Layer, options_of, resolve
from mindone_opensora.config.sampling import MAX_SAMPLES, PER_PROMPT, ConditioningConfig, SampleConfig, SamplingConfig
from mindone_opensora.data.old_caches import files_in, read_stored_prompt
from mindone_opensora.modeling.diffusion import DiffusionModel
from mindone_opensora.modeling.request import REFERENCE_IMAGES, VIDEO, SampleRequest, SampleSettings
from mindone_opensora.sampling import prompts
from mindone_opensora.sampling.prompt_files import prompt_rows
from mindone_opensora.sampling.sampler import conditions_of

log = logging.getLogger(__name__)

_AT_THE_START = "0"  # a mask strategy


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
    own = config.sampling.row_settings
    for name in dict.fromkeys(name for row in rows for name in row.settings if name not in own):
        value, *others = {row.settings.get(name) for row in rows}
        section = str(options[name].section)
        stated = None if others else getattr(resolve(SampleConfig, [Layer(path, {name: value})]), section)
        if others or getattr(stated, name) != getattr(getattr(config, section), name):
            overruled.append(name)
    if overruled:
        log.warning("%s sets %s, but the command's own values are used.", path, ", ".join(overruled))


def for_each_prompt(option: str, values: list[str], count: int) -> list[str]:
    if len(values) not in (0, 1, count):
        raise UserError(
            f"{option} has {len(values)} entries for {count} prompt(s).",
            'Give one for all, or one for each; "" stands for none, and ";" joins the parts of one.',
        )
    return values if len(values) == count else (values or [""]) * count


def _identity(request: SampleRequest) -> tuple:
    return tuple(sorted(request.files.items())), request.strategy


def numbered(requests: Iterable[SampleRequest]) -> list[SampleRequest]:
    """Number them, count those that ask for the same, and put references at the start unless a strategy says more."""
    asked: Counter[tuple] = Counter()
    result: list[SampleRequest] = []
    for request in requests:
        request = request._replace(strategy=request.strategy or (_AT_THE_START if request.references else ""))
        same = (request.prompt, _identity(request))
        result.append(request._replace(number=len(result), repeat=asked[same]))
        asked[same] += 1
    return result


def list_requests(settings: SamplingConfig, options: ConditioningConfig, model: DiffusionModel) -> list[SampleRequest]:
    """A prompt's trailing JSON may name files under any key that one of the model's conditions accepts."""
    sources = given_prompts(settings)
    if len(sources) * settings.num_samples > MAX_SAMPLES:
        raise UserError(
            f"The job has {len(sources) * settings.num_samples:,} samples, and the limit is {MAX_SAMPLES:,}.",
            "Divide the job.",
        )
    given = {name: for_each_prompt(name, getattr(options, name), len(sources)) for name in PER_PROMPT}
    keys = [*prompts.JSON_KEYS, *(key for condition in model.conditions for key in condition.accepted)]
    requests = []
    for place, source in enumerate(sources):
        texts: tuple[str | Path, ...]
        if isinstance(source, Path):
            prompt, texts = prompts.Prompt(read_stored_prompt(source)[0], {}), (source,) * options.loop
        else:
            prompt = prompts.split_json(source, model.lenient_json, keys)
            model.text.require_readable(prompt.text, "The prompt")
            suffixes = (settings.aes, settings.flow, settings.camera_motion)
            texts = tuple(prompts.loop_texts(prompt.text, options.loop, *suffixes))
        cells = {name: values[place] for name, values in given.items()}
        cells[REFERENCE_IMAGES] = ";".join(options.reference_images)
        cells |= {key: cell for key, cell in prompt.settings.items() if cell}
        strategy = cells.pop("mask_strategy")
        requests += [SampleRequest(prompt.text, texts, prompts.files_in_cells(cells), strategy)] * settings.num_samples
    return numbered(requests)


def check_requests(
    requests: Sequence[SampleRequest], settings: SampleSettings, options: ConditioningConfig, model: DiffusionModel
) -> None:
    """Refuse what the model would ignore, and what its conditions lack or cannot use."""
    accepted = {key for condition in model.conditions for key in condition.accepted}
    required = {key for condition in model.conditions for key in condition.required}
    for request in {_identity(request): request for request in requests}.values():
        if VIDEO in request.files.keys() - accepted and not settings.strength:
            raise UserError(
                f"This {model.name} model takes no control video.",
                "To change the video itself, set strength: 0.3 keeps most of it, and 0.8 little.",
            )
        if foreign := request.files.keys() - accepted - {VIDEO}:
            raise UserError(f"This {model.name} model takes no {min(foreign)}.", "Leave it out.")
        if missing := required - request.files.keys():
            raise UserError(f"This {model.name} model needs {min(missing)} with each prompt.", "Name a file in it.")
        if request.strategy not in ("", _AT_THE_START) and "mask_strategy" not in model.sampling_options:
            raise UserError(f"This {model.name} model takes no mask_strategy.", "Leave it out.")
        for condition in conditions_of(model):
            condition.check(request, settings, options)
