import base64
import random
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from mindone_opensora.media.write import write_numbered
from mindone_opensora.parallel.exchange import Exchange
from mindone_opensora.parallel.topology import ALONE
from mindone_opensora.reports import report
from mindone_opensora.reports.charts import chart
from mindone_opensora.reports.curves import Curve, Median
from mindone_opensora.reports.summary import Summary
from mindone_opensora.training.agreement import SkippedClips
from mindone_opensora.training.metrics import FILE, SKIPPED_FILE, VALIDATION_FILE, Metrics, json_line, read_metrics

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
    drawn = chart({"": Curve(points.tolist())})
    assert b"<!-- 25 -->" in drawn and len(drawn) < 100_000


def test_the_stretches_of_a_long_curve_are_its_means_and_extremes():
    values = np.random.default_rng(0).random(3000)
    curve = Curve(enumerate(values))
    stretches = values.reshape(-1, curve.stretch_length)
    expected = [np.arange(3000).reshape(stretches.shape).mean(1), stretches.mean(1), stretches.min(1), stretches.max(1)]
    assert curve.stretch_length == 8
    np.testing.assert_allclose(curve.outline(), expected)


def test_the_median_of_a_long_series_is_drawn_from_all_of_it():
    median = Median(random.Random(0))
    for value in range(50_000):
        median.add(value)
    assert median.value == pytest.approx(25_000, rel=0.1)


def write_delays(folder, ranks, updates, slow=lambda step: None):
    """Any rank may hold an update of 10 s up by as much as 4 s. `slow` names one that does so by 3 s."""
    rng, lines = random.Random(0), []
    for step in range(1, updates + 1):
        rank, delay = (rng.randrange(ranks), 4 * rng.random()) if slow(step) is None else (slow(step), 3.0)
        lines.append(update(step, "1x8x8", 10, 0, ranks=ranks, slowest_rank=rank, slowest_delay_s=delay))
    (folder / FILE).write_text("".join(lines))
    return folder


@pytest.mark.parametrize(
    ("ranks", "updates", "slow", "named"),
    [
        (2, 12, lambda step: 1, [1]),
        (64, 5000, lambda step: 37 if step > 4900 else None, [37]),
        (64, 1000, lambda step: 5 if step < 500 else None, [5]),
        (64, 400, lambda step: 8 + step % 8, list(range(8, 16))),
        (2, 500, lambda step: None, []),
        (64, 20, lambda step: None, []),
    ],
    ids=["always", "lately", "earlier", "a node", "by turns", "too few to tell"],
)
def test_a_straggler_is_named_before_the_first_chart(tmp_path, ranks, updates, slow, named):
    page = report.report(write_delays(tmp_path, ranks, updates, slow))
    opening = Page(page).texts[: Page(page).texts.index("Training")]
    assert sorted(int(text.split()[1]) for text in opening if " the others up" in text) == named
    assert ("No rank stands out" in page.read_text()) == (not named)


def test_the_chart_of_ranks_has_the_delay_in_its_row_and_at_its_steps(tmp_path):
    delays = Summary(write_delays(tmp_path, 4, 1000, lambda step: 2 if step > 601 else 0) / FILE).delays
    edges, shares = delays.grid()
    assert (edges[0], edges[-1]) == (2, 1001) and not shares[[1, 3]].any()
    np.testing.assert_allclose(shares[2], 0.3 * (np.array(edges[:-1]) > 601))


def test_ten_times_the_log_takes_no_more_memory(tmp_path):
    def peak(lines):
        figures = {"ranks": 8, "slowest_delay_s": 0.5, "skipped": True, "clips": ["a.mp4"]}
        text = "".join(update(step, "1x8x8", step, 0, slowest_rank=step % 8, **figures) for step in range(1, lines))
        (tmp_path / FILE).write_text(text)
        tracemalloc.start()
        Summary(tmp_path / FILE)
        Metrics(tmp_path, lines, lines).close()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(2)  # for the imports
    assert 1.3 * peak(800) > peak(8000)
    assert any("7,799 more are in" in text for text in Page(report.report(tmp_path)).texts)


@pytest.mark.parametrize("stored", sorted(Path(__file__).parents[1].glob(f"releases/*/runs/causalvae/{FILE}")))
def test_the_log_of_a_release_has_a_page(tmp_path, stored):
    texts = Page(report.report(stored.parent, tmp_path / "report.html")).texts
    assert "Time of an update" in texts and "Ranks" not in texts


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
