"""No part of a caption or a prompt is lost without a word."""

from contextlib import nullcontext

import pytest

from mindone_opensora import UserError
from mindone_opensora.config.encoders import TextConfig
from mindone_opensora.data.captions import caption_loss
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.losses import warn_of_caption_losses
from mindone_opensora.encoders import tokenizer
from mindone_opensora.encoders.text import TextEncoder
from mindone_opensora.families.opensora.options import OpenSoraConfig
from mindone_opensora.training.objectives.denoising import Denoising
from mindone_opensora.training.previews import asked_for
from tests.distributed.jobs import TABLE
from tests.unit.test_defaults_footage import config_of

CAT = "一只橘色的猫在草地上奔跑"


@pytest.mark.parametrize(
    ("text", "cleans", "loss"),
    [
        (CAT, True, "nothing of it is left"),
        (CAT, False, "nothing of it is left"),
        ("A cat runs on the grass 橘猫.", True, "2 of its characters"),
        ("ねこ。", True, "nothing of it is left"),
        ("IMG_20240101.mp4", True, "after cleaning"),
        ("IMG_20240101.mp4", False, None),
        ("A café at dusk.", True, None),
        ("", True, None),
    ],
)
def test_what_t5_does_not_get(text, cleans, loss):
    assert loss in caption_loss(text, cleans) if loss else caption_loss(text, cleans) is None


def test_scan_cache_and_train_name_the_rows_unless_the_family_reads_chinese(script, tmp_path, caplog):
    table = tmp_path / "t.csv"
    table.write_text(f"path,text\nclips/plain.mp4,{CAT}\nclips/still.png,A grey wall.\n", encoding="utf-8")
    config = OpenSoraConfig(data={"csv_path": str(table), "video_folder": str(TABLE.parent)})
    warn_of_caption_losses(load_dataset(config.data), config)
    assert "The caption of clips/plain.mp4" in caplog.text and "still.png" not in caplog.text
    for family, is_named in (("opensora-v1-2", True), ("cogvideox", True), ("wan", False)):
        said = script("scan", f"--family {family} --video_folder", TABLE.parent, table).out
        assert ("clips/plain.mp4: its caption is not read: T5 reads no Chinese" in said) == is_named


def test_the_encoder_says_once_what_it_cuts_off_or_cannot_read(caplog):
    encoder = TextEncoder(TextConfig(t5_model_name_or_path="random:tiny"), max_tokens=8)
    encoder.tokens(["a b c d e f g"])
    assert not caplog.text
    for _ in range(2):
        encoder.tokens(["a b c d e f g h", CAT])
    assert caplog.text.count("has 9 tokens, and is cut off at 8") == caplog.text.count("nothing of it is left") == 1
    encoder.vocabulary = lambda text: [tokenizer.UNKNOWN, 7]
    encoder.tokens(["кошка"])
    assert "no token for 1 part" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_read"), [("opensora-v1-2/tiny", False), ("cogvideox/tiny-t2v", False), ("wan/tiny-t2v", True)]
)
def test_no_preview_is_made_of_a_prompt_of_which_nothing_is_read(name, is_read):
    def begin(prompt, **changes):
        config = config_of(name, csv_path=str(TABLE), preview_prompts=[prompt], **changes)
        return [each.prompt for each in asked_for(config.preview, config.data, Denoising(config).model)]

    assert begin("A cat 猫") == ["A cat 猫"] and begin(CAT, data_rules=1) == [CAT]
    with nullcontext() if is_read else pytest.raises(UserError, match=r"Preview prompt 1.*no Chinese"):
        begin(CAT)
