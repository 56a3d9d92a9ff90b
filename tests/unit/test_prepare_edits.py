"""What a second run of `prepare` keeps, and its captions from a model."""

import base64
import csv
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

import pytest

from mindone_opensora.base.files import lock_folder
from mindone_opensora.commands.prepare import prepare
from mindone_opensora.config.preparation import PrepareConfig
from mindone_opensora.preparation import captioner, review
from mindone_opensora.preparation import rows as making
from tests.unit.test_prepare import film, rows, shots

KEY = "key-for-the-mock"


@pytest.fixture(scope="module", autouse=True)
def all_cores():
    """Replaces the suite's fixture, which imports MindSpore."""


@pytest.fixture(scope="module")
def decoded(tmp_path_factory):
    """Footage of three and of two clips with its scores, so that no test here decodes."""
    folder = tmp_path_factory.mktemp("decoded")
    film(folder / "in/a.mp4", *shots()[:3])
    film(folder / "in/b.mp4", *shots()[3:5])
    prepare(folder / "in", PrepareConfig(output_path=str(folder / "out")))
    return folder


@pytest.fixture
def out(decoded, tmp_path):
    shutil.copytree(decoded / "in", tmp_path / "in")
    shutil.copytree(decoded / "out/analysis", tmp_path / "out/analysis")
    return tmp_path / "out"


@pytest.fixture
def run(script, out):
    return lambda line="", status=0: script("prepare", line, out.with_name("in"), "--output_path", out, status=status)


def save(table, changed, encoding="utf-8", **dialect):
    with table.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list({column: None for row in changed for column in row}), **dialect)
        writer.writeheader()
        writer.writerows(changed)


def texts(table):
    return [row["text"] for row in rows(table)]


def test_edits_in_a_spreadsheet_outlast_later_runs(run, out):
    run("--caption First --trigger_word sks")
    first, second, _ = rows(out / "train.csv")
    edited = [first | {"text": "sks 自行车; red", "note": "good"}, second | {"crop": "0 64 0 72"}]
    for row in edited:
        row.update({end: f"{float(row[end]):g}".replace(".", ",") for end in ("start", "end")})
        row["path"] = row["path"].replace("/", "\\")
    save(out / "train.csv", edited, "utf-8-sig", delimiter=";")
    for _ in range(2):
        run("--caption Second --trigger_word sks")
        assert rows(out / "train.csv") == [
            first | {"text": "sks 自行车; red", "caption_source": "edited", "note": "good"},
            second | {"text": "sks Second", "crop": "[0, 64, 0, 72]", "note": ""},
        ]
        assert [(row["start"], row["reason"]) for row in rows(out / "dropped.csv")] == [("3.0400", "deleted")]
    run("--trigger_word ohwx")
    assert texts(out / "train.csv") == ["ohwx 自行车; red", "ohwx Second"]
    run("--caption Third --discard_edits True")
    assert texts(out / "train.csv") == ["Third"] * 3


def test_other_thresholds_lose_no_edit_and_bring_back_no_deleted_footage(run, out):
    run("--caption Plain")
    first, second, _ = rows(out / "train.csv")
    save(out / "train.csv", [first | {"text": "Mine"}, second])
    assert "1 edited row(s)" in run("--caption Plain --min_seconds 1.5").err
    orphan = rows(out / "dropped.csv")[0]
    assert (orphan["reason"], orphan["text"], orphan["end"]) == ("edit without a clip", "Mine", "1.2000")
    run("--caption Plain --max_seconds 2")
    assert texts(out / "train.csv") == ["Mine", "Plain"]
    assert [row["reason"] for row in rows(out / "dropped.csv")] == ["deleted", "deleted"]


def test_rows_that_the_user_trims_repeats_or_moves_stay_so(run, out):
    run("--caption Plain")
    first, second, third = rows(out / "train.csv")
    trimmed = first | {"start": "0:00.2"}
    save(out / "val.csv", [*rows(out / "val.csv"), third, {"path": "typo.mp4", "text": "Mine"}])
    save(out / "train.csv", [trimmed, second, second])
    for _ in range(2):
        printed = run("--caption Plain").err
        assert "scenes may leak" in printed and "do not exist: 'typo.mp4'" in printed
        assert rows(out / "train.csv") == [second, trimmed, second] and third in rows(out / "val.csv")


def stopped_after(tables_written):
    calls, write_rows = iter(range(9)), making.write_rows

    def write_some(*arguments):
        if next(calls) == tables_written:
            raise KeyboardInterrupt
        write_rows(*arguments)

    return mock.patch.object(making, "write_rows", write_some)


@pytest.mark.parametrize("tables_written", [0, 1, 2])
def test_a_stop_between_two_tables_is_taken_for_no_edit(run, out, tables_written):
    run("--caption First")
    with stopped_after(tables_written):
        run("--caption Second --val_fraction 0 --max_seconds 2", status=130)
    run("--caption Third")
    assert (texts(out / "train.csv"), texts(out / "val.csv")) == (["Third"] * 3, ["Third"] * 2)


def test_what_cannot_be_understood_is_not_overwritten(run, out):
    (out / "train.csv").write_text("path,text\n")
    assert "has no prepared.json beside it" in run(status=2).err
    (out / "train.csv").unlink()
    run("--caption Plain")
    with lock_folder(out):
        assert "Another job" in run(status=2).err
    save(out / "train.csv", [row | {"end": "soon"} for row in rows(out / "train.csv")])
    assert "Line 2 of" in run(status=2).err and rows(out / "train.csv")[0]["end"] == "soon"
    (out / "prepared.json").write_text('{"format_version": 3}')
    assert "format_version 3" in run(status=2).err


def test_a_single_source_is_not_held_out_and_the_user_is_told(run, out):
    (out.parent / "in/b.mp4").unlink()
    assert "a single file" in run("--caption Plain").err
    assert rows(out / "val.csv") == [] and len(list(out.glob("analysis/*"))) == 1


def test_many_clips_get_several_pages(run, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(review, "PAGE_ENTRIES", 2)
        run()
    pages = [out / name for name in ("index.html", "clips-2.html", "clips-3.html")]
    assert [page.read_text().count("<figure>") for page in pages] == [2, 2, 1]
    run()
    assert list(out.glob("*.html")) == pages[:1]


class Model(BaseHTTPRequestHandler):
    """Works through the server's `replies`: a status, None for silence, bytes for a raw body, or a caption."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, self.headers["Authorization"], request))
        reply = self.server.replies.pop(0) if self.server.replies else "The video shows a street.\n"
        if len(request["messages"][0]["content"]) - 1 > self.server.most_images:
            reply = 400
        if reply is None:
            self.rfile.read(1)  # until the client gives up
            return
        body = {"choices": [{"message": {"content": reply}, "finish_reason": "stop"}]}
        if request["max_tokens"] < self.server.thought_tokens:
            body = {"choices": [{"message": {"content": None, "reasoning_content": "Hm"}, "finish_reason": "length"}]}
        if isinstance(reply, int):
            body = {"error": {"message": f"No, {self.headers['Authorization']}"}}
        self.send_response(reply if isinstance(reply, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("CAPTION_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.replies, server.requests, server.most_images, server.thought_tokens = [], [], 20, 0
        server.flags = f"--caption_url http://127.0.0.1:{server.server_port}/v1 --caption_model vlm --val_fraction 0"
        server.flags += " --caption_requests 1"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_model_captions_what_has_no_caption_despite_timeouts_limits_and_empty_replies(run, out, model):
    (out.parent / "in/b.txt").write_text("From a file.")
    model.replies = [429, None, "<think>Hm.</think> A van.", " ", "A taxi."]
    run(f"{model.flags} --caption_timeout 1 --trigger_word sks")
    assert [(row["text"], row["caption_source"]) for row in rows(out / "train.csv")] == [
        *((text, "model:vlm") for text in ("sks A van.", "sks A taxi.", "sks A street.")),
        *[("sks From a file.", "file")] * 2,
    ]
    assert "written by the model vlm" in (out / "index.html").read_text()
    path, authorization, request = model.requests[-1]
    *pictures, prompt = request["messages"][0]["content"]
    assert (path, authorization, prompt["type"]) == ("/v1/chat/completions", f"Bearer {KEY}", "text")
    assert [base64.b64decode(part["image_url"]["url"].split(",")[1])[:2] for part in pictures] == [b"\xff\xd8"] * 3
    run(f"{model.flags} --trigger_word sks")
    assert len(model.requests) == 6 and texts(out / "train.csv")[0] == "sks A van."


def test_clips_that_the_model_fails_on_are_named_and_asked_for_again(run, out, model):
    model.replies = ["", b"<html>", 500, 307]
    printed = run(f"{model.flags} --caption_retries 0").err
    assert texts(out / "train.csv") == ["", "", "", "", "A street."]
    assert "a.mp4 at 0.00 s: the reply is empty" in printed and "no caption for 4 of 5" in printed
    assert KEY not in printed and not any(KEY.encode() in file.read_bytes() for file in out.rglob("*.*"))
    run(model.flags)
    assert texts(out / "train.csv") == ["A street."] * 5
    assert [path for path, _, _ in model.requests] == ["/v1/chat/completions"] * 9


def test_a_server_that_keeps_failing_is_left_alone(run, model, monkeypatch):
    monkeypatch.setattr(captioner, "MAX_FAILURES_IN_A_ROW", 2)
    model.replies = [503] * 5
    assert "keeps failing" in run(f"{model.flags} --caption_retries 0").err


@pytest.mark.parametrize("most", [1, 2])
def test_a_limit_on_images_stops_the_run_and_is_named(run, out, model, most):
    model.most_images = most
    assert f"Pass --caption_frames {most}," in run(model.flags, status=2).err
    run(f"{model.flags} --caption_frames {most}")
    assert texts(out / "train.csv") == ["A street."] * 5


def test_a_clip_that_is_refused_for_its_content_stops_nothing(run, out, model):
    model.replies = [400]
    run(model.flags)
    assert texts(out / "train.csv") == ["", *["A street."] * 4]


def test_a_model_that_thinks_up_its_tokens_stops_the_run_until_it_gets_more(run, out, model, monkeypatch):
    monkeypatch.setattr(captioner, "MAX_FAILURES_IN_A_ROW", 2)
    model.thought_tokens = 3000
    printed = run(model.flags, status=2).err
    assert "first 2 clips" in printed and "caption_max_tokens" in printed and "again" not in printed
    run(f"{model.flags} --caption_max_tokens 4096")
    assert texts(out / "train.csv") == ["A street."] * 5


def test_thoughts_that_never_end_are_no_caption():
    assert captioner.tidy("<think>It may be a van") == ""


def test_a_refusal_stops_the_run_and_openais_own_key_is_never_sent(run, model, monkeypatch):
    monkeypatch.delenv("CAPTION_API_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    model.replies = [401] * 5
    assert "refuses the request" in run(model.flags, status=2).err
    assert model.requests[0][1] == "Bearer none"
