"""Tables as people have them give the clean result, or a message that names the row and the cause."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindone_opensora import UserError
from mindone_opensora.config.data import DataConfig
from mindone_opensora.data import table as table_module
from mindone_opensora.data.table import locate, read_table

CLEAN = [("a.mp4", "A cat, asleep"), ("b c.mp4", "A dog")]


def read(folder, content, name="table.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(DataConfig(csv_path=str(folder / name), **options))


def rows(table):
    return list(zip(table.names, table.captions, strict=True))


@pytest.mark.parametrize(
    "text",
    [
        'video,caption\na.mp4,"A cat, asleep"\nb c.mp4,A dog\n',
        'path, text\na.mp4, "A cat, asleep"\nb c.mp4, A dog',
        ' PATH ;Text \r\na.mp4;A cat, asleep\r\n"b c.mp4";"A dog" \r\n',
        "path\ttext\ra.mp4\tA cat, asleep\rb c.mp4\tA dog\r",
        "path|text\na.mp4|A cat, asleep\nb c.mp4|A dog\n",
        'id,Caption,File Name,\n1,"A cat, asleep",a.mp4,\n2,A dog,b c.mp4,\n',
        'My clips\nexported "today", by me\n\npath,text\n\na.mp4,"A cat, asleep"\n,\n  \nb c.mp4,A dog\n\n',
        "Video\n\npath;text\na.mp4;A cat, asleep\nb c.mp4;A dog\n",
        "sep=;\npath;text\na.mp4;A cat, asleep\n# checked\nb c.mp4;A dog\n\x1a",
        '\ufeffpath,text\na.mp4,"A cat, asleep"\n\ufeffpath,text\nb c.mp4,A dog\n',
        "path,text\na.mp4,A cat, asleep\nb c.mp4,A dog\n",
        '"path" , "text"\n"a.mp4" , "A cat, asleep"\n"b c.mp4" , "A dog"\n',
    ],
)
def test_layouts(tmp_path, text):
    assert rows(read(tmp_path, text)) == CLEAN


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        *((name, "海边 café 🌅") for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        *(("gbk", caption) for caption in ("海边的日落，一只猫在睡觉。", "a cat 日落", "镜头缓缓掠过鹦鹉")),
        *(("cp1252", caption) for caption in ("un café", "Größe über", "ação", "the dog’s “café” – 5°…", "École")),
    ],
)
def test_encodings(tmp_path, encoding, caption):
    assert read(tmp_path, f"path,text\na.mp4,{caption}\n".encode(encoding)).captions == [caption]


@pytest.mark.parametrize(
    ("encoding", "caption"), [("gbk", "海边的日落"), ("gbk", "the dog’s tail"), ("cp1252", "a Pokémon")]
)
def test_one_caption_among_much_english_tells_the_encoding(tmp_path, encoding, caption):
    english = "A golden retriever runs along a beach at sunset. " * 4
    content = "path,text\n" + f"a.mp4,{english}\n" * 1000 + f"b.mp4,{english}{caption}\n"
    assert read(tmp_path, content.encode(encoding)).captions[-1] == english + caption


@pytest.mark.parametrize("caption", ["海边的日落", "un café à Zürich", "the dog’s “ball”"])
def test_no_damaged_byte_makes_utf_8_pass_for_another_encoding(tmp_path, caption):
    clean = f"path,text\na.mp4,{caption}\nb.mp4,{caption}\n".encode()
    for position in range(clean.index(b"b.mp4"), len(clean)):
        with pytest.raises(UserError, match=r"Line 3 .* not valid utf-8"):
            read(tmp_path, clean[:position] + b"\xff" + clean[position + 1 :])


def test_a_byte_order_mark_wins_over_the_named_encoding(tmp_path):
    content = "path,text\na.mp4,海边 \ufffd\n"
    for encoding in ("utf-8-sig", "utf-16", "utf-32"):
        assert read(tmp_path, content.encode(encoding), table_encoding="gbk").captions == ["海边 \ufffd"]


@pytest.mark.parametrize(
    ("encoding", "caption"),
    [
        ("cp1250", "Mały kot śpi"),
        ("euc_kr", "고양이가 자고 있다"),
        ("cp1251", "кошка спит"),
        ("shift_jis", "猫が寝ている"),
        ("big5", "一隻貓在睡覺"),
        ("mac_roman", "un café"),
        ("gbk", "un café"),
        ("cp1252", "naïve"),  # as likely in Central Europe's code page
        ("mac_roman", "El niño corre"),
        ("euc_kr", "여자가 비 오는 거리를 걷고 있다"),
        ("cp1254", "Küçük bir kız sahilde koşuyor"),
    ],
)
def test_other_encodings_must_be_named(tmp_path, encoding, caption):
    content = f"path,text\na.mp4,{caption}\n".encode(encoding)
    with pytest.raises(UserError, match=r"Line 2 .* table_encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, table_encoding=encoding).captions == [caption]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a.mp4,A cat\n", "no column named 'path' or 'video'; it has 'a.mp4', 'A cat'"),
        ("Title\npath,height\na.mp4,3\n", r"\(line 2\) has no column named 'text' or 'caption'"),
        ("path,text,caption\na.mp4,x,y\n", "'text' and 'caption'.*caption_column"),
        ("path,text,height\na.mp4,x,3\nb.mp4,A cat, asleep,3\n", "Line 3 .* 4 cells under 3"),
        ('path,text\na.mp4,"A cat",asleep\n', "Line 2 .* 3 cells under 2"),
        ("path,text\na.mp4,A cat\nasleep\n", "Line 3 .* only 1 of 2"),
        ('path,text\na.mp4,"two\nlines"\nb.mp4,"open\nc.mp4,"x"\n', "starts in line 4"),
        ('path,text\na.mp4,"never closed\nb.mp4,x\n', "starts in line 2"),
        ("path,text\na.mp4,海边\n".encode() + b"b.mp4,caf\xe9\n", "Line 3 .* not valid utf-8"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00\x00\x00!\x00", "not a text file"),
        ("path,text\na.mp4,A\0cat\n", "Line 2 .* NUL"),
        pytest.param("path,text\na.mp4," + "x" * 10_001, "row 2 .* 10,001 characters", id="long caption"),
        pytest.param("path,text\n" + "x" * 1_000_001, "Line 2 .* longer than", id="long line"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_a_title_is_no_header_even_when_captions_are_not_needed(tmp_path):
    (tmp_path / "t.csv").write_text("Video\npath;text\n#1.mp4;\n")
    assert read_table(DataConfig(csv_path=str(tmp_path / "t.csv")), need_captions=False).names == ["#1.mp4"]


def test_row_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(table_module, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="more than 2 rows"):
        read(tmp_path, "path,text\n" + "a.mp4,x\n" * 3)


def test_columns_can_be_chosen(tmp_path):
    text = "clip,path,text,long\na.mp4,no,no,yes\n"
    assert rows(read(tmp_path, text, video_column="Clip", caption_column="long")) == [("a.mp4", "yes")]
    with pytest.raises(UserError, match="Did you mean 'long'"):
        read(tmp_path, text, caption_column="lung")


def test_sizes_that_are_not_plain_numbers_are_left_to_probing(tmp_path):
    table = read(tmp_path, "path;text;Num Frames;height;width\na;x;51.0; 720;1280\nb;x;n/a;1.080;-3\nc;x\n")
    assert table.sizes.tolist() == [[51, 720, 1280], [0, 0, 0], [0, 0, 0]]


CAPTIONS = st.text(st.sampled_from("ab ,;\t|\"'\n#\\é海\u2028"), min_size=1).map(str.strip).filter(bool)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(CAPTIONS, min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans(), st.booleans())
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, captions, separator, quote_all, caption_first):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, quoting=csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL)
    records = [("path", "text"), *((f"{n}.mp4", caption) for n, caption in enumerate(captions))]
    writer.writerows(record[::-1] if caption_first else record for record in records)
    assert rows(read(tmp_path_factory.getbasetemp(), text.getvalue())) == records[1:]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.sampled_from([b"", b"path,text\n", b'{"path":', b"\xff\xfe"]), st.binary(max_size=30), st.booleans())
def test_no_bytes_crash_the_reader(tmp_path_factory, start, rest, as_json):
    try:
        table = read(tmp_path_factory.getbasetemp(), start + rest, "t.jsonl" if as_json else "t.csv")
    except UserError as error:
        assert error.remedy
    else:
        assert len(table.names) == len(table.captions) == len(table.sizes)


def test_json(tmp_path):
    records = [{"path": "a.mp4", "text": "A cat, asleep", "height": 48}, {"Caption": ["A dog"], "video": "b c.mp4"}]
    lines = read(tmp_path, "\ufeff" + "\r\n\r\n".join(map(json.dumps, records)), "t.jsonl")
    assert (rows(lines), lines.sizes.tolist()) == (CLEAN, [[0, 48, 0], [0, 0, 0]])
    assert rows(read(tmp_path, json.dumps(records, indent=2), "t.json")) == CLEAN


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"path": "b"', "Line 2 .* not valid JSON"),
        ("3", "Row 2 .* not an object"),
        ('{"text": "b"}', "Row 2 .* no column named 'path'"),
        ('{"path": "b", "text": ["x", ["y"]]}', "row 2 .* not one text"),
        ('{"path": "b", "text": "\\ud83c"}', "Row 2 .* half of"),
        pytest.param('{"path": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_bad_json_names_the_row(tmp_path, second, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, '{"path": "a", "text": "x"}\n' + second, "t.jsonl")


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    names, captions = zip(*CLEAN, strict=True)
    parquet.write_table(arrow.table({"path": names, "text": captions, "num_frames": [51.0, None]}), tmp_path / "t.pq")
    table = read_table(DataConfig(csv_path=str(tmp_path / "t.pq")))
    assert (rows(table), table.sizes[:, 0].tolist()) == (CLEAN, [51, 0])
    with pytest.raises(UserError, match="Parquet"):
        read(tmp_path, "path,text", "t.parquet")


@pytest.mark.parametrize("entry", [".", "prompts.txt", "videos.txt"])
def test_cogvideo_lists(tmp_path, entry):
    (tmp_path / "videos.txt").write_text("a.mp4\r\nb c.mp4\r\n\r\n")
    (tmp_path / "images.txt").write_text("a.png\nb.png\n")
    (tmp_path / "prompts.txt").write_text("A cat, asleep\nA dog", encoding="utf-16")
    config = DataConfig(csv_path=str(tmp_path / entry))
    assert (rows(read_table(config)), read_table(config).root) == (CLEAN, tmp_path)
    (tmp_path / "prompts.txt").write_text("A cat,\nasleep\nA dog")
    with pytest.raises(UserError, match=r"2 clips, but .* 3 prompts"):
        read_table(config)


def test_a_folder_with_a_text_beside_each_clip(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/again").symlink_to(tmp_path)
    for name in ("a.v2.MP4", "._a.mp4", "sub/b.png", "bare.mov", "notes.md"):
        (tmp_path / name).touch()
    (tmp_path / "a.v2.txt").write_text("\ufeffA cat\r\nasleep\r\n")
    (tmp_path / "sub/b.png.TXT").write_text("海边的日落", encoding="gbk")
    table = read_table(DataConfig(csv_path=str(tmp_path)))
    assert rows(table) == [("a.v2.MP4", "A cat\nasleep"), ("bare.mov", ""), ("sub/b.png", "海边的日落")]


def test_paths_from_other_systems(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/café.mp4").touch()
    (tmp_path / "odd\\name.mp4").touch()
    assert locate(tmp_path, unicodedata.normalize("NFD", "sub\\café.mp4")).samefile(tmp_path / "sub/café.mp4")
    assert locate(tmp_path, "odd\\name.mp4").exists()
    assert locate(tmp_path / "elsewhere", str(tmp_path / "sub/café.mp4")).exists()
