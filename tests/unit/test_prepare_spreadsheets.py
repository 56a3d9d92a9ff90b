"""The tables of `prepare` on their way through a spreadsheet."""

# ruff: noqa: F811

import pytest

from mindone_opensora.config.data import DataConfig
from mindone_opensora.data.table import read_table
from tests.unit.test_prepare import film, rows, shots
from tests.unit.test_prepare_edits import all_cores, decoded, out, run, save, texts  # noqa: F401


def captions(table):
    return read_table(DataConfig(csv_path=str(table))).captions


@pytest.mark.parametrize("caption", ["=1+1 on a board", "+1", "- A dog", "@sks runs", "'=' is a sign"])
def test_a_caption_is_no_formula_and_reads_back_unchanged(run, out, caption):
    (out.parent / "in/a.txt").write_text(caption)
    run()
    save(out / "train.csv", [row | {"note": "=x", "mark": "-1.5"} for row in rows(out / "train.csv")])
    run("--min_seconds 1.5")
    assert captions(out / "train.csv") == [caption] * 2
    for row in rows(out / "train.csv"):
        assert (row["text"], row["caption_source"], row["note"], row["mark"]) == (f"'{caption}", "file", "'=x", "-1.5")


def test_dropped_captions_are_no_formulas_and_an_error_value_is_no_edit(run, out):
    run("--caption=-A")
    first, second, third = rows(out / "train.csv")
    save(out / "train.csv", [first | {"text": "=Mine"}, second | {"text": "#NAME?"}, third | {"text": "-A"}])
    run("--min_seconds 1.5")
    assert [(row["text"], row["caption_source"]) for row in rows(out / "train.csv")] == [("'-A", "option")] * 2
    assert texts(out / "dropped.csv") == ["'=Mine", "'-A"]


def test_an_apostrophe_in_any_other_table_stays(tmp_path):
    save(tmp_path / "own.csv", [{"path": "a.mp4", "text": "'@home' on a sign"}])
    assert captions(tmp_path / "own.csv") == ["'@home' on a sign"]


@pytest.mark.parametrize("rate", [30, 120])
def test_rounded_times_mean_the_same_clips_and_a_trimmed_one_does_not(script, tmp_path, rate):
    film(tmp_path / "in/a.mp4", *shots()[:3], rate=rate)
    table = tmp_path / "out/train.csv"

    def prepare():
        script("prepare", "--caption Plain --min_seconds 0.2", tmp_path / "in", "--output_path", table.parent)
        return rows(table)

    first, second, third = prepare()
    for form in ("{:.2f}", "{:.1f}", "0:{:06.3f}"):
        saved = [row | {end: form.format(float(row[end])) for end in ("start", "end")} for row in rows(table)]
        save(table, [saved[0], saved[1] | {"text": form}, saved[2]])
        assert prepare() == [first, second | {"text": form, "caption_source": "edited"}, third]
    trimmed = third | {"end": f"{float(third['end']) - 1 / rate:.4f}"}
    save(table, [first, trimmed])
    assert prepare() == [first, trimmed]


@pytest.mark.parametrize("encoding", ["gbk", "cp1252", "mac-roman"])
def test_the_words_that_were_written_tell_a_tables_encoding(run, out, encoding):
    (out.parent / "in/b.mp4").rename(out.parent / "in/café.mp4")
    run("--caption Plain")
    first, second = rows(out / "val.csv")
    save(out / "val.csv", [first | {"text": "Mine"}, second], encoding)
    run()
    assert rows(out / "val.csv") == [first | {"text": "Mine", "caption_source": "edited"}, second]


def test_an_encoding_that_nothing_tells_must_be_named(run, out):
    run("--caption Plain")
    save(out / "val.csv", [row | {"text": "A café"} for row in rows(out / "val.csv")], "gbk")
    assert "Line 2 of" in (printed := run(status=2).err) and "table_encoding" in printed
    (out.parent / "in/a.txt").write_text("A Pokémon", "gbk")
    for _ in range(2):  # the second run finds the table in UTF-8
        run("--table_encoding gbk")
        assert (texts(out / "train.csv"), texts(out / "val.csv")) == (["A Pokémon"] * 3, ["A café"] * 2)
    assert "a.txt" in run("--caption Plain", status=2).err
    assert "not a text encoding" in run("--table_encoding gkb", status=2).err


@pytest.mark.parametrize(
    "garble",
    [lambda text: text.encode("cp1252", "replace"), lambda text: text.encode().decode("mac-roman").encode()],
    ids=["saved without its letters", "opened in another encoding"],
)
def test_letters_that_a_spreadsheet_has_lost_are_restored(run, out, garble):
    (out.parent / "in/b.mp4").rename(out.parent / "in/猫.mp4")
    run("--caption 一只猫")
    before = (out / "val.csv").read_text()
    (out / "val.csv").write_bytes(garble(before))
    run()
    assert (out / "val.csv").read_text() == before
