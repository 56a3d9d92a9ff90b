"""`prepare` knows footage by its content, wherever it is moved and however long it is away."""

# ruff: noqa: F811

import shutil

import pytest

from mindone_opensora.preparation import contents
from mindone_opensora.preparation.rows import split
from tests.unit.test_prepare import FAST, film, rows, shots
from tests.unit.test_prepare_edits import all_cores, decoded, model, out, run, save, stopped_after, texts  # noqa: F401


def tables(out, old="", new=""):
    return [(out / name).read_text().replace(old, new) for name in ("train.csv", "val.csv")]


def edit(out):
    """Change a caption, delete a row and add one."""
    first, second, _, *others = rows(out / "train.csv")
    save(out / "train.csv", [first | {"text": "Mine"}, second, *others, first | {"end": "0.5", "text": "Added"}])


@pytest.mark.parametrize("paths_are_corrected", [False, True])
def test_edits_and_the_split_follow_a_renamed_folder(script, run, out, model, paths_are_corrected):
    run(f"{model.flags} --val_fraction 0.5")
    edit(out)
    run("--val_fraction 0.5")
    expected = tables(out, "../in/", "../shots/")
    folder = out.with_name("in").rename(out.with_name("shots"))
    if paths_are_corrected:
        for name, text in zip(("train.csv", "val.csv"), expected, strict=True):
            (out / name).write_text(text)
    for flags in ("", model.flags):
        script("prepare", f"{flags} --val_fraction 0.5", folder, "--output_path", out)
        assert tables(out) == expected and len(model.requests) == 5


@pytest.mark.parametrize("tables_written", [0, 1, 3])
def test_two_files_that_swap_names_keep_their_rows_even_through_a_stop(run, out, tables_written):
    run("--caption Plain")
    edit(out)
    a, b = out.parent / "in/a.mp4", out.parent / "in/b.mp4"
    spare = a.rename(out.parent / "spare")
    b.rename(a), spare.rename(b)
    with stopped_after(tables_written):
        run(status=0 if tables_written == 3 else 130)
    run()
    assert [(row["path"], row["text"]) for row in rows(out / "train.csv")] == [
        ("../in/b.mp4", text) for text in ("Mine", "Plain", "Added")
    ]
    assert [row["path"] for row in rows(out / "val.csv")] == ["../in/a.mp4"] * 2


@pytest.mark.parametrize("name", ["a.mp4", "b.mp4"])
def test_footage_that_was_away_has_its_captions_and_its_side_again(run, out, model, name):
    run(f"{model.flags} --val_fraction 0.1")
    edit(out)
    run()
    before = tables(out)
    away = (out.parent / "in" / name).rename(out.parent / name)
    assert f"rows of ../in/{name} are left out" in run().err
    assert len(rows(out / "val.csv")) == (2 if name == "a.mp4" else 0)
    away.rename(out.parent / "in" / name)
    for flags in ("", f"{model.flags} --val_fraction 0.1"):
        run(flags)
        assert tables(out) == before and len(model.requests) == 5


def test_no_file_changes_its_side_to_fill_a_table():
    assert split({"a": 1, "b": 2}, 0.1, {"a": False, "b": False, "c": True}) == {"a": False, "b": False}
    assert split({"c": 1}, 0.1, {"a": False, "c": True}) == {"c": True}


def test_other_footage_of_the_same_name_and_length_takes_no_caption_of_the_old(run, out, model):
    run(model.flags)
    edit(out)
    run("--val_fraction 0")
    before, file = tables(out), out.parent / "in/b.mp4"
    old = file.read_bytes()
    film(file, *(shot[:, ::-1] for shot in shots()[3:5]))
    assert "Other footage has taken the place of ../in/b.mp4" in run("--val_fraction 0").err
    assert [row["text"] for row in rows(out / "train.csv") if row["path"] == "../in/b.mp4"] == ["", ""]
    file.write_bytes(old)
    run("--val_fraction 0")
    assert tables(out) == before


def test_a_file_that_is_encoded_again_keeps_its_edits_and_its_side(run, out, model):
    run(f"{model.flags} --val_fraction 0.1")
    edit(out)
    (out.parent / "in/a.mp4").unlink()
    film(out.parent / "in/a.mkv", *shots()[:3], options=FAST | {"crf": "22"})
    assert "../in/a.mkv changed" in run().err
    assert [(row["path"], row["text"]) for row in rows(out / "train.csv")] == [
        ("../in/a.mkv", text) for text in ("Mine", "", "Added")
    ]


def test_a_copy_brings_back_no_deleted_row_and_stands_in_for_its_original(run, out):
    run("--caption Plain")
    edit(out)
    run()
    before = tables(out)
    for name in ("a.mp4", "b.mp4"):
        shutil.copy(out.parent / "in" / name, out.parent / "in" / f"0{name}")
    run()
    assert tables(out) == before
    (out.parent / "in/a.mp4").unlink()
    run()
    assert tables(out, "0a.mp4", "a.mp4") == before


def test_a_new_file_joins_the_rows_that_the_user_wrote_for_it(run, out):
    later = (out.parent / "in/b.mp4").rename(out.parent / "b.mp4")
    run("--caption Plain")
    later.rename(out.parent / "in/b.mp4")
    save(out / "train.csv", [*rows(out / "train.csv"), {"path": "../in/b.mp4", "end": "1", "text": "Mine"}])
    assert "leak" not in run("--caption Plain").err and rows(out / "val.csv") == []


def test_a_file_is_read_for_its_digest_only_once(script, run, out, monkeypatch):
    run()
    read = []
    monkeypatch.setattr(contents, "file_digest", lambda path: read.append(path.name) or "0" * 64)
    folder = out.with_name("in").rename(out.with_name("shots"))
    (folder / "new.bin").write_bytes(b"x")
    script("prepare", "", folder, "--output_path", out)
    assert read == ["new.bin"]
