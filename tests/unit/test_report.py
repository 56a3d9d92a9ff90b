import base64
from html.parser import HTMLParser

import numpy as np
import pytest

from mindone_opensora.media.write import write_numbered
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.reports import report
from mindone_opensora.training.agreement import SkippedClips
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, json_line, read_metrics

MARKUP = '</td><script>alert("x")</script><img src=//a onerror=b> & 猫'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.texts = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)

    def row(self, first, length):
        return self.texts[self.texts.index(first) :][:length]


def update(step, bucket, seconds, waited, **others):
    times = {"step_s": seconds, "data_wait_s": waited, "samples_per_s": 4 / seconds}
    return json_line({"step": step, "loss": 1 / step, "grad_norm": 2.0, "bucket": bucket, **times, **others})


@pytest.fixture
def run(tmp_path):
    folder = tmp_path / "<b>run"
    write_numbered(folder / "previews/step-00000002", 0, np.zeros((1, 16, 16, 3), np.uint8), 8, "older")
    write_numbered(folder / "previews/step-00000010", 0, np.zeros((5, 16, 16, 3), np.uint8), 8, MARKUP)
    lines = [update(1, "1x8x8", 100, 50), update(2, "1x8x8", 1, 0), update(3, "1x8x8", 3, 1), update(4, "5x8x8", 4, 0)]
    lines += [update(5, "5x8x8", 4, 2, loss=float("nan"), skipped=True, clips=[MARKUP]), '{"step": 6, "lo']
    (folder / FILE).write_text("".join(lines))
    (folder / VALIDATION_FILE).write_text(json_line({"step": 4, "val_psnr": 21.5, "val_ema_psnr": 22.25}))
    (folder / "config.yaml").write_text(MARKUP)
    SkippedClips(folder, Exchange(ALONE)).start(0, [(MARKUP, "it is empty"), ("bad\udcff.mp4", MARKUP)])
    return folder


def test_the_figures_of_each_bucket_leave_out_the_compiling_update(run):
    page = Page(report.report(run))
    assert page.row("1x8x8", 5) == ["1x8x8", "2", "2", "2.667", "25.0%"]
    assert page.row("5x8x8", 5) == ["5x8x8", "2", "4", "1", "25.0%"]
    assert page.row("val_ema_psnr", 3) == ["val_ema_psnr", "22.25", "4"]
    assert any("up to step 5." in text for text in page.texts)


def test_the_page_needs_no_other_file_and_text_stays_text(run):
    page = Page(report.report(run))
    assert [text.strip() for text in page.texts].count(MARKUP) == 5 and page.texts.count("<b>run") == 2
    assert "script" not in page.tags and "b" not in page.tags
    kinds = [source.partition(";")[0] for source in page.sources]
    assert kinds == ["data:image/svg+xml"] * 4 + ["data:video/mp4", "data:image/png"]
    assert base64.b64decode(page.sources[4].partition(",")[2]) == next(run.rglob("*.mp4")).read_bytes()


def test_previews_beyond_the_limit_are_counted_and_the_newest_stay(run, monkeypatch):
    monkeypatch.setattr(report, "PREVIEW_BYTES", next(run.rglob("*.mp4")).stat().st_size)
    texts = Page(report.report(run)).texts
    assert "Step 10" in texts and "Step 2" not in texts and any(text.startswith("1 more") for text in texts)


def test_a_spike_in_a_long_run_is_drawn():
    points = np.stack([np.arange(100_000), np.ones(100_000)], 1)
    points[54_321, 1] = 25
    drawn = report.chart({"": points})
    assert b"<!-- 25 -->" in drawn and len(drawn) < 100_000


def test_a_run_that_has_just_begun_has_a_page(tmp_path):
    (tmp_path / FILE).touch()
    assert any("No update has been logged" in text for text in Page(report.report(tmp_path)).texts)


def test_only_an_earlier_report_is_replaced(run, script):
    script("report", "", run)
    script("report", "", run)
    assert "not a report" in script("report", "", run, "--output_path", run / "config.yaml", status=2).err
    assert f"Did you mean {run}?" in script("report", "", run.parent, status=2).err


def test_a_failing_clip_is_listed_once_also_after_a_resume(tmp_path):
    def part(first_step, failures):
        skipped = SkippedClips(tmp_path, Exchange(ALONE))
        skipped.start(first_step, [("gone", "missing")])
        for step, clip in failures:
            skipped.note([(clip, "damaged")])
            skipped.gather(step)
        return [(entry["step"], entry["clip"]) for entry in read_metrics(tmp_path / SKIPPED_FILE)]

    assert part(0, [(1, "a"), (2, "a"), (5, "b")]) == [(0, "gone"), (1, "a"), (5, "b")]
    assert part(3, [(4, "a"), (6, "c")]) == [(0, "gone"), (1, "a"), (6, "c")]
