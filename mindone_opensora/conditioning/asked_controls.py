"""Checks and reads the control that a request's files describe."""

from pathlib import Path

import numpy as np

from mindone_opensora.base.errors import UserError
from mindone_opensora.conditioning.given_files import fitted_frames, frames_in, only_file, require_image, resized
from mindone_opensora.conditioning.made_controls import Control, filtered
from mindone_opensora.config.sampling import MAX_REFERENCE_IMAGES
from mindone_opensora.data.aligned import misfit
from mindone_opensora.media.colours import TRANSPARENCY
from mindone_opensora.media.transforms import place_within
from mindone_opensora.media.video import probe_clip, remarks_on
from mindone_opensora.modeling.request import MASK, REFERENCE_IMAGES, REFERENCES, VIDEO, SampleRequest, SampleSettings


def _check_mask(mask: Path, video: Path) -> None:
    if reason := misfit(probe_clip(mask), probe_clip(video)):
        raise UserError(
            f"The mask {mask} does not lie over {video}: {reason}.",
            "Give an image with the video's proportions, or a video that also has its frames.",
        )
    if TRANSPARENCY in remarks_on(mask):
        raise UserError(
            f"The mask {mask} has transparent pixels, which may mean either.", "Save it in black and white."
        )


def check_files(request: SampleRequest, settings: SampleSettings, making: str | None) -> None:
    """`making` is the option make_control. The video's own length is checked for every model."""
    video, mask, opening = (only_file(request, key) for key in (VIDEO, MASK, REFERENCES))
    if (mask or making) and not video:
        raise UserError(f"{MASK if mask else 'make_control'} is set, and there is no video.", "Name one in video.")
    if making == "inpaint" and not mask:
        raise UserError("inpaint needs a mask.", "Give one that is white where the video is to be repainted.")
    if making not in (None, "inpaint") and mask:
        raise UserError(f"make_control {making} makes a mask of its own.", "Leave out mask.")
    if making == "outpaint" and settings.strength:
        raise UserError("outpaint has no picture in its margins that strength could change.", "Unset strength.")
    if video and making == "outpaint" and place_within(probe_clip(video)[1:], settings.size)[1] == settings.size:
        raise UserError(f"{video} leaves no margin to outpaint.", "Set an image_size of other proportions.")
    if video and mask:
        _check_mask(mask, video)
    if opening and (frames := probe_clip(opening).num_frames) >= settings.frames:
        raise UserError(
            f"{opening} has {frames} frame(s), which leaves none of {settings.frames} to generate.",
            f"Raise num_frames, or give {REFERENCES} only the frames to continue from.",
        )
    images = request.files.get(REFERENCE_IMAGES, ())
    if len(images) > MAX_REFERENCE_IMAGES:
        raise UserError(f"A prompt has {len(images)} {REFERENCE_IMAGES}.", f"Keep at most {MAX_REFERENCE_IMAGES}.")
    for path in images:
        require_image(path, REFERENCE_IMAGES)


def _with_margins(video: Path, settings: SampleSettings, start: int) -> Control:
    (top, left), (height, width) = place_within(probe_clip(video)[1:], settings.size)
    known = Control.of(np.stack([resized(each, (height, width)) for each in frames_in(video, start, settings.frames)]))
    control, inside = Control.blank(*settings.shape), np.s_[..., top : top + height, left : left + width]
    control.video[inside], control.mask[inside] = known.video, 0
    return control


def read_control(request: SampleRequest, settings: SampleSettings, making: str | None, start: int) -> Control:
    """Return that of the loop which begins at this frame."""
    video, path, frames = only_file(request, VIDEO), only_file(request, MASK), settings.frames
    if not video:
        return Control.blank(*settings.shape)
    if making == "outpaint":
        return _with_margins(video, settings, start)
    pixels, mask = fitted_frames(video, settings, start, frames), None
    if path and probe_clip(path).num_frames == 1:
        mask = fitted_frames(path, settings)[..., 0].repeat(frames, 0)
    elif path:
        mask = fitted_frames(path, settings, start, frames)[..., 0]
    if making == "inpaint":
        return Control.of(pixels, mask).greyed()
    return Control.of(filtered(pixels, making) if making else pixels, mask)
