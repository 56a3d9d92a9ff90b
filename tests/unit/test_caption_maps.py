"""JSON that maps files' names to their captions, as diffusion-pipe and sd-scripts keep it."""

import json
from pathlib import Path

import pytest

from mindone_opensora import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.table import read_table

GIVEN = Path(__file__).parents[1] / "inputs/captions-json"


def rows(path):
    table = read_table(DataConfig(csv_path=str(path)))
    return sorted(zip(table.names, table.captions, strict=True))


def folder_with(folder, captions, *clips, **style):
    folder.mkdir(exist_ok=True)
    for clip in clips:
        (folder / clip).touch()
    (folder / "captions.json").write_text(json.dumps(captions, **style))
    return folder


@pytest.mark.parametrize("path", [GIVEN, GIVEN / "captions.json"])
def test_the_file_and_its_folder(path):
    assert rows(path) == [("boat.mp4", "A blue boat drifts."), ("kite.mp4", "A red kite climbs.")]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    "captions",
    [
        {"a.mp4": "One."},
        {"a.mp4": {"caption": "One."}},
        {"a": {"caption": "One."}},
        {"a": ["One."]},
        {"data": [{"path": "a.mp4", "text": "One."}]},
        {"path": "a.mp4", "text": "One."},
    ],
)
def test_kindred_forms(tmp_path, captions, indent):
    folder_with(tmp_path, captions, "a.mp4", indent=indent)
    assert rows(tmp_path) == rows(tmp_path / "captions.json") == [("a.mp4", "One.")]


def test_each_of_several_captions_gets_a_row(tmp_path):
    folder_with(tmp_path / "in", {"a.mp4": ["One.", "Two."], "b.mp4": []}, "a.mp4", "b.mp4", "c.mp4")
    assert rows(tmp_path) == [("in/a.mp4", "One."), ("in/a.mp4", "Two."), ("in/b.mp4", ""), ("in/c.mp4", "")]


def test_a_text_file_goes_first_and_the_other_clips_keep_their_captions(tmp_path, caplog):
    folder_with(tmp_path, {"a.mp4": ["One."], "b.mp4": ["Two."]}, "a.mp4", "b.mp4")
    (tmp_path / "a.txt").write_text("Mine.")
    assert rows(tmp_path) == [("a.mp4", "Mine."), ("b.mp4", "Two.")]
    assert "a.mp4" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a.mp4": ["One."],\n"a.mp4": ["Two."]\n}', "'a.mp4' twice"),
        ('{"a.mp4": ["One."], "a.mp4": ["Two."]}', "'a.mp4' twice"),
        ('{\n"a.mp4": ["One."]\n"b.mp4": ["Two."]\n}', "Line 3 .* not valid JSON"),
        ('{"a.mp4": [["One.", {"Two.": 2}]]}', "not one text"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "captions.json").write_text(text)
    with pytest.raises(UserError, match=message):
        rows(tmp_path / "captions.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("start", ['[{"path": "a.mp4", "text": "', ' \n{\n"a.mp4": "', '{"a.mp4": "'])
def test_too_large_a_document_is_refused_unread(tmp_path, monkeypatch, start, encoding):
    with (tmp_path / "a.json").open("wb") as file:
        file.write(start.encode(encoding))
        file.truncate((1 << 30) + 1)
    monkeypatch.setattr("mindone_opensora.data.text_files._encoding", lambda *_: pytest.fail("it was read"))
    with pytest.raises(UserError, match="more than 1 GiB"):
        rows(tmp_path / "a.json")
