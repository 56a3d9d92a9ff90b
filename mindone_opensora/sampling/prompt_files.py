"""Files of prompts: lines of text, and tables or lists whose rows may have settings."""

import logging
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from mindone_opensora.base.errors import UserError
from mindone_opensora.base.files import stamp
from mindone_opensora.config.sampling import MAX_SAMPLES, check_prompt_length
from mindone_opensora.data.columns import DIRECTIONS, REFERENCES, Wanted, find_columns, mention_unread, parse_directions
from mindone_opensora.data.delimited import delimited_rows
from mindone_opensora.data.json_records import JSON_SUFFIXES, json_records
from mindone_opensora.data.text_files import UnknownEncoding, printable, read_lines

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

# Our options, under the names that finetrainers, musubi-tuner and diffusers give them.
_OF_SAMPLING = {
    "sampling_steps": ("samplingsteps", "steps", "numinferencesteps", "samplesteps"),
    "seed": ("seed",),
    "guidance_scale": ("guidancescale", "cfg", "scale"),
    "flow_shift": ("flowshift", "discreteflowshift"),
    "negative_prompt": ("negativeprompt", "negative"),
    "num_samples": ("numsamples", "numvideosperprompt"),
    "sampler": ("sampler", "samplesampler"),
    "strength": ("strength", "denoisingstrength"),
    "conditioning_scale": ("conditioningscale", "vacescale"),
}
# In a table of clips, these describe the clips.
_OF_VIDEO = {
    "height": ("height",),
    "width": ("width",),
    "num_frames": ("numframes", "framecount", "frames", "videolength"),
    "fps": ("fps", "framerate"),
    "resolution": ("resolution",),
    "aspect_ratio": ("aspectratio",),
    "aes": ("aes",),
    "flow": ("flow",),
    "camera_motion": ("cameramotion",),
}
_CLIP_COLUMNS = ("path", "video", "filename", "filepath", "file")
_NOT_FOLLOWED = (
    *("control_image_path", "controlnet_image"),
    *("one_frame", "lora_path", "lora_strength", "image_size", "loop", "guidance_scale_2"),
)
_EXTRAS = (
    *REFERENCES,
    *DIRECTIONS,
    ("last_image", ("lastimage", "endimage", "endimagepath")),
    ("video_path", ("videopath",)),  # in a table, that of a clip
    *_OF_SAMPLING.items(),
    *_OF_VIDEO.items(),
    *((name, (name.replace("_", ""),)) for name in _NOT_FOLLOWED),
    *((f"clip {name}", (name,)) for name in _CLIP_COLUMNS),
    ("cfg_scale", ("cfgscale",)),  # beside it, musubi-tuner's guidance_scale is for models with embedded guidance
    ("image", ("image",)),
    ("image_path", ("imagepath",)),
)
_WANTED = Wanted(paths=False, extras=_EXTRAS)
# As musubi-tuner and sd-scripts end a line: `--w 640 --h 480 --n blurred`.
_FLAG = re.compile(r"(?<!\S)(--(?:(?:[whfdsgl]|fs|seed|steps)(?=\s+-?\.?\d)|(?:[ni]|ei|c[in]|ss|of)(?=\s+\S)))", re.I)
_LABELS = {
    **{"w": "width", "h": "height", "f": "num_frames", "d": "seed", "s": "sampling_steps", "steps": "sampling_steps"},
    **{
        "g": "guidance_scale",
        "l": "cfg_scale",
        "fs": "flow_shift",
        "n": "negative_prompt",
        "i": "image_path",
        "ss": "sampler",
    },
    **{
        "ei": "last_image",
        "cn": "control",
        "ci": "control_image_path",
        "of": "one_frame",
        "seed": "seed",
    },
}
_COMMENT = re.compile(r"#(?!\w)")


class PromptRow(NamedTuple):
    number: int
    text: str
    references: dict[str, str]  # its files and its mask_strategy, under the names of those options
    settings: dict[str, Any]  # by our options' names
    is_clip: bool = False


def _check_text(text: str, where: str) -> None:
    check_prompt_length(text, where)
    if flags := _FLAG.findall(text):
        raise UserError(
            f"{where} has the settings {', '.join(flags)} in its prompt.",
            "Give each a column of its own, or write the prompts as the lines of a .txt file.",
        )


def _line(number: int, line: str, path: Path) -> PromptRow:
    text, *rest = (part.strip() for part in _FLAG.split(line))
    cells: dict[str, str] = {}
    for part in [text, *rest[1::2]] if rest else ():
        if unknown := re.search(r"\s(--[A-Za-z]\w*)(\s|$)", part):
            raise UserError(f"Line {number} of {path} has the unknown setting {unknown[1]}.", "Remove it.")
    for flag, value in zip(rest[::2], rest[1::2], strict=True):
        if cells.setdefault(label := _LABELS[flag[2:].lower()], value) != value:
            raise UserError(f"Line {number} of {path} sets {label} twice.", "Keep one.")
    if rest and not text:
        raise UserError(f"Line {number} of {path} has settings and no prompt.", "Put them after a prompt, on its line.")
    return _row(number, text, cells, path, is_table=False, kind="Line")


def _lines(path: Path) -> Iterator[PromptRow]:
    comments = 0
    for number, line in enumerate(map(str.strip, read_lines(path, None)), 1):
        if _COMMENT.match(line) or (line.startswith("#") and _FLAG.search(line)):
            comments += 1
        elif line:
            if line.startswith("#"):
                log.info("Line %d of %s is a prompt. A comment has a space after its #.", number, printable(str(path)))
            yield _line(number, line, path)
    if comments:
        log.info("Passing over %d comment(s) in %s.", comments, printable(str(path)))


def _toml_records(path: Path) -> Iterator[tuple[int, Any]]:
    try:
        shared = tomllib.loads("".join(read_lines(path, None))).get("prompt")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid TOML ({error}).", "Correct it.") from None
    if not isinstance(shared, dict) or not isinstance(rows := shared.pop("subset", None), list):
        raise UserError(f"{path} has no prompts.", "Give each a [[prompt.subset]] section, as musubi-tuner does.")
    return enumerate((shared | row if isinstance(row, dict) else row for row in rows), 1)


def _record_cells(records: Iterable[tuple[int, Any]], path: Path) -> Iterator[tuple[int, str, dict[str, str]]]:
    unread: dict[str, None] = {}
    for number, record in records:
        record, where = record if isinstance(record, dict) else {"text": record}, f"Row {number} of {path}"
        keys, values = list(record), ["" if value is None else value for value in record.values()]
        columns = find_columns(keys, _WANTED, where)
        position, extras = columns.caption or 0, columns.extras
        if not isinstance(values[position], str):
            raise UserError(f"The prompt in row {number} of {path} is not one text.", "Give each its own row.")
        unread |= dict.fromkeys(columns.unread)
        yield number, values[position].strip(), {label: str(values[at]).strip() for label, at in extras.items()}
    mention_unread(unread, path)


def _directions(cells: dict[str, str], where: str) -> dict[str, str]:
    try:
        control, mask, images = parse_directions(cells)
    except ValueError as error:
        raise UserError(f"{where} cannot be used: {error}.", "Correct it.") from None
    if control and "video_path" in cells:
        raise UserError(f"{where} has both a control and a video_path.", "Keep one.")
    files = {"last_image": cells.get("last_image"), "video": control or cells.get("video_path"), "mask": mask}
    return {key: cell for key, cell in (files | {"reference_images": ";".join(images)}).items() if cell}


def _row(number: int, text: str, cells: dict[str, str], path: Path, is_table: bool, kind: str = "Row") -> PromptRow:
    where, cells = f"{kind} {number} of {path}", {label: cell for label, cell in cells.items() if cell}
    if "cfg_scale" in cells:
        cells["guidance_scale"] = cells["cfg_scale"]
    _check_text(text, where)
    is_clip = any(label.startswith("clip ") for label in cells) or bool(is_table and cells.pop("video_path", None))
    if refused := [name for name in _NOT_FOLLOWED if name in cells]:
        raise UserError(f"{where} sets {refused[0]}, which is not read from a file of prompts.", "Remove it.")
    references = {label: cells[label] for label, _ in REFERENCES if label in cells} | _directions(cells, where)
    image = None if is_clip else cells.get("image_path") or cells.get("image")
    if image and references.setdefault("reference_path", image) != image:
        raise UserError(f"{where} has both an image and a reference.", "Keep one.")
    names = [name for name in (*_OF_SAMPLING, *(() if is_clip else _OF_VIDEO)) if name in cells]
    settings: dict[str, Any] = {name: re.sub(r"^(\d+)\.0$", r"\1", cells[name]) for name in names}
    for name in settings.keys() & {"guidance_scale", "flow_shift", "aes", "flow", "strength", "conditioning_scale"}:
        settings[name] = unicodedata.normalize("NFKC", settings[name]).replace(",", ".")  # none reaches a thousand
    if any(size := (settings.pop("height", None), settings.pop("width", None))):
        if not all(size):
            raise UserError(f"{where} has only one of height and width.", "Give both.")
        settings["image_size"] = size
    return PromptRow(number, text, references, settings, is_clip)


def _rows(path: Path) -> Iterator[PromptRow]:
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml", ".parquet"):
        raise UserError(f"{path} is a {suffix} file.", "Prompts are read from .txt, .csv, .json, .jsonl and .toml.")
    if suffix in (".csv", ".tsv"):
        cells = ((number, row.caption or "", dict(row.extras)) for number, row in delimited_rows(path, _WANTED, None))
        return (_row(*each, path, is_table=True) for each in cells)
    if suffix in (*JSON_SUFFIXES, ".toml"):
        records = _toml_records(path) if suffix == ".toml" else json_records(path, None)
        return (_row(*each, path, is_table=False) for each in _record_cells(records, path))
    return _lines(path)


@lru_cache(1)  # a command asks several times, and its remarks should be logged once
def _read(path: Path, _state: object) -> list[PromptRow]:
    rows = []
    try:
        for row in _rows(path):
            if row.text or row.references:
                rows.append(row)
            if len(rows) > MAX_SAMPLES:
                raise UserError(f"{path} has more than {MAX_SAMPLES:,} prompts.", "Divide the job.")
    except UnknownEncoding as error:
        raise UserError(error.message, "Save it as UTF-8.") from None
    if not rows:
        raise UserError(f"{path} holds no prompt.", "Write one on each line.")
    if any(row.is_clip for row in rows):
        log.info("%s lists clips. Their sizes, rates and scores are not taken as settings.", printable(str(path)))
    return rows


def prompt_rows(path: Path) -> list[PromptRow]:
    """Blank rows are passed over."""
    return _read(path, (path.absolute(), stamp(path)))


def settings_in(path: Path, decided: Iterable[str] = ()) -> dict[str, Any]:
    """Return the settings on which all rows agree, and the others' names as row_settings. Leave out the `decided`."""
    first, *rest = rows = prompt_rows(path)
    names = dict.fromkeys(name for row in rows for name in row.settings if name not in decided)
    differing = [name for name in names if any(row.settings.get(name) != first.settings.get(name) for row in rest)]
    return {name: first.settings[name] for name in names if name not in differing} | {"row_settings": differing}
