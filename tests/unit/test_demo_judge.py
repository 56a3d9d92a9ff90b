import numpy as np

from mindone_opensora.demo.clips import ALL_PROMPTS, BACKGROUND, captioned_clips, draw_clip, judge, write_dataset
from mindone_opensora.media.video import read_clip

WANTED = list(ALL_PROMPTS.values())


def test_drawn_clips_score_one_and_mismatched_clips_zero(tmp_path):
    write_dataset(tmp_path, captioned_clips(ALL_PROMPTS, 2, np.random.default_rng(0)))
    for number, path in zip(range(2 * len(WANTED)), sorted(tmp_path.glob("*.mp4")), strict=True):
        seen = judge(read_clip(path))
        assert [wanted for wanted in WANTED if seen == wanted] == [WANTED[number // 2]]


def test_a_reversed_clip_moves_the_other_way():
    assert judge(draw_clip("red", "left", np.random.default_rng(0))[::-1]) == ("red", "right")


def test_clips_without_one_moving_ball_of_a_known_colour_match_no_prompt():
    rng = np.random.default_rng(0)
    clip = draw_clip("green", "down", rng)
    impostors = {
        "noise": rng.integers(0, 256, clip.shape, np.uint8),
        "blank": np.full_like(clip, BACKGROUND),
        "still": clip[:1].repeat(len(clip), 0),
        "there and back": np.concatenate([clip[:5], clip[3::-1]]),
        "cyan": np.stack([clip[..., 0], clip[..., 1], clip[..., 1]], -1),
        "two balls": np.maximum(clip, clip[::-1, :, ::-1]),
        "vanishes": np.concatenate([clip[:-1], np.full_like(clip[:1], BACKGROUND)]),
    }
    assert {name: judge(pixels) for name, pixels in impostors.items()} == dict.fromkeys(impostors)
