"""Where the captions of `prepare` come from, where the trigger word goes, and which replies are none."""

# ruff: noqa: F811

import json
import time
from contextlib import suppress
from pathlib import Path

import pytest

from mindone_opensora import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.inspection import load_dataset
from mindone_opensora.data.trigger import has_placeholder, with_trigger
from mindone_opensora.sampling.prompt_files import prompt_rows
from tests.unit.test_prepare import rows
from tests.unit.test_prepare_edits import Model, all_cores, decoded, model, out, run, save, texts  # noqa: F401

INPUTS = Path(__file__).parents[1] / "inputs"


@pytest.fixture
def prepared(script, tmp_path):
    def call(name, line="", status=0):
        printed = script("prepare", f"--val_fraction 0 {line}", INPUTS / name, "--output_path", tmp_path, status=status)
        return printed.err if status else rows(tmp_path / "train.csv")

    return call


def test_the_trigger_word_takes_the_place_of_its_placeholder(prepared, tmp_path):
    assert "--trigger_word WORD" in prepared("placeholder", status=2) and not (tmp_path / "train.csv").exists()
    for line in ("--trigger_word zorv", ""):
        assert [row["text"] for row in prepared("placeholder", line)] == [
            "zorv rows a blue boat.",
            "A red kite climbs above zorv.",
        ]


def test_training_fills_the_placeholder_too_or_refuses_it(script):
    folder = str(INPUTS / "placeholder")
    assert "boat.mp4: its caption has [trigger]" in script("scan", "", folder).out
    with pytest.raises(UserError, match=r"boat.mp4 has \[trigger\].*--trigger_word"):
        load_dataset(DataConfig(csv_path=folder))
    filled = load_dataset(DataConfig(csv_path=folder, trigger_word="zorv"))
    assert filled.captions == ["zorv rows a blue boat.", "A red kite climbs above zorv."]
    assert load_dataset(DataConfig(csv_path=folder, data_rules=1)).captions[0] == "[trigger] rows a blue boat."


def test_a_prompt_file_of_unknown_encoding_gets_a_remedy_that_sample_has(tmp_path):
    (tmp_path / "prompts.txt").write_text("a café", "gbk")
    with pytest.raises(UserError, match=r"cannot be told for sure. Save it as UTF-8.$"):
        prompt_rows(tmp_path / "prompts.txt")


def test_a_placeholder_is_filled_in_captions_of_any_source_and_follows_a_new_word(run, out, model):
    model.replies = ["A [Trigger] rides."] * 5
    run(f"{model.flags} --trigger_word zorv")
    first, *others = rows(out / "train.csv")
    save(out / "train.csv", [first | {"text": "[TRIGGER] and [trigger]"}, *others])
    run()
    assert texts(out / "train.csv") == ["zorv and zorv", *["A zorv rides."] * 2]
    run(r"--trigger_word o\1x")
    assert texts(out / "train.csv") == [r"o\1x and o\1x", *[r"A o\1x rides."] * 2]


def test_the_trigger_word_stays_until_it_is_removed(run, out):
    (out.parent / "in/a.txt").write_text("A van.")
    for line, expected in (("--caption Plain --trigger_word sks", "sks "), ("", "sks "), ("--trigger_word None", "")):
        run(line)
        assert (texts(out / "train.csv")[0], texts(out / "val.csv")[0]) == (f"{expected}A van.", f"{expected}Plain")


def test_a_phones_photo_is_one_whole_image(prepared, tmp_path):
    photo = prepared("phone", "--min_sharpness 0 --duplicate_distance -1")[0]
    caption = (INPUTS / "phone/IMG_0001.txt").read_text().strip()
    assert (Path(photo["path"]).name, photo["start"], photo["end"], photo["text"]) == ("IMG_0001.HEIC", "", "", caption)
    assert "resolution 192x256" in (tmp_path / "index.html").read_text()


def test_an_interlaced_tape_is_one_clip(prepared):
    assert [row["text"] for row in prepared("interlaced")] == [(INPUTS / "interlaced/00001.txt").read_text().strip()]


def test_captions_json_is_read(prepared, tmp_path):
    assert [row["text"] for row in prepared("captions-json")] == ["A blue boat drifts.", "A red kite climbs."]
    assert rows(tmp_path / "dropped.csv") == []


@pytest.mark.parametrize(
    ("files", "expected", "unused"),
    [
        ({"videos.txt": "a.mp4\n", "prompts.txt": "One\n"}, ["One"] * 3, []),
        ({"metadata.csv": "file_name,start,end,text\na.mp4,0,3,One\na.mp4,3,,Two\n"}, ["One", "One", "Two"], []),
        ({"captions.json": '{"a.mp4": ["One", "Two"], "c.mp4": ["No"]}'}, ["One"] * 3, ["../in/a.mp4", "../in/c.mp4"]),
    ],
)
def test_other_tables_among_the_footage_give_captions(run, out, files, expected, unused):
    for name, text in files.items():
        (out.parent / "in" / name).write_text(text)
    run("--caption Other")
    assert texts(out / "train.csv") == expected and [row["path"] for row in rows(out / "dropped.csv")] == unused


def completion(content, reason="stop"):
    return json.dumps({"choices": [{"message": {"content": content}, "finish_reason": reason}]}).encode()


@pytest.mark.parametrize(
    "replies",
    [
        ["Let me look. <think>It may be", "<THINKING>It may be", "[THINK]It may be", completion("A", "content_filter")],
        ['```json\n{"caption": "A van."}\n```', '{"caption": "A"}', "I'm sorry, I can't.", completion("A", "abort")],
    ],
)
def test_what_is_no_caption_is_a_failure_and_is_asked_for_again(run, out, model, replies):
    model.replies = [*replies, "<think>Hm.</think><answer>A {curly} van.</answer>"]
    assert "no caption for 4 of 5" in run(f"{model.flags} --caption_retries 0").err
    assert texts(out / "train.csv") == [*[""] * 4, "A {curly} van."]
    run(model.flags)
    assert texts(out / "train.csv") == [*["A street."] * 4, "A {curly} van."]


def test_json_is_a_caption_if_the_prompt_asks_for_it(run, out, model):
    model.replies = ['{"subject": "A van."}']
    run(f"{model.flags} --caption_prompt JSON")
    assert texts(out / "train.csv")[0] == '{"subject": "A van."}'


@pytest.mark.parametrize("at_once", [0, 19], ids=["in the headers", "in the body"])
def test_the_timeout_holds_for_the_whole_reply(run, out, model, monkeypatch, at_once):
    def dribble(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        reply = b"HTTP/1.0 200 OK\r\n\r\n" + completion("Too late.")
        with suppress(OSError):
            self.wfile.write(reply[:at_once])
            for byte in reply[at_once:]:
                self.wfile.write(bytes([byte]))
                time.sleep(0.05)

    monkeypatch.setattr(Model, "do_POST", dribble)
    printed = run(f"{model.flags} --caption_timeout 0.3 --caption_retries 0 --caption_requests 5").err
    assert "within the caption_timeout of 0.3 s" in printed and texts(out / "train.csv") == [""] * 5


def test_the_word_also_takes_the_place_of_name_which_alone_may_be_ordinary_text():
    caption = "A sign above [name]."
    assert with_trigger(caption, "zorv") == "A sign above zorv."
    assert with_trigger(caption, None) == caption and not has_placeholder(caption)
