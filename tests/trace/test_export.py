import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from evtrain import veto
from evtrain.trace import samples
from tests.helpers import run_python
from tests.trace.helpers import VERSION_1, cli, traced
from tests.trace.test_reading import enter, leave, write

pytestmark = pytest.mark.cpu

MARKUP = '</script><img src=x onerror="document.title=1"><b>%{x}</b> &amp;'


def events(folder, out, *options):
    assert cli("export", folder, out, *options).status == 0
    return json.loads(out.read_text(), parse_constant=pytest.fail)["traceEvents"]


def test_the_chrome_trace_has_a_track_per_rank_with_all_its_spans(tmp_path):
    exported = events(VERSION_1, tmp_path / "out.json")
    names = {e["pid"]: e["args"]["name"] for e in exported if e["name"] == "process_name"}
    assert names == {0: "rank 0", 1: "rank 1"}
    for rank in names:
        opened = (VERSION_1 / f"rank-{rank}.jsonl").read_text().count('{"in":')
        assert sum(e["ph"] == "X" and e["pid"] == rank for e in exported) == opened
    marks = [(e["pid"], e["args"]) for e in exported if e["name"] == "veto"]
    assert marks == [(1, {"step": 2, "what": "gradient spike"})]
    chosen = events(VERSION_1, tmp_path / "one.json", "--steps", "1:2")
    assert {e["args"]["step"] for e in chosen if e["ph"] == "X"} == {1}


def test_ranks_share_a_clock_and_an_open_span_reaches_the_report_of_its_hang(tmp_path):
    hang = {"hang": "[fetch]", "step": 0, "t": 9 * 10**6, "seconds": 1, "stack": []}
    write(tmp_path, enter(0, 1), leave(0, 3), began=500)
    write(tmp_path, enter(0, 1), hang, rank=1, began=700)
    slices = [e for e in events(tmp_path, tmp_path / "out.json") if e["ph"] == "X"]
    assert [(e["ts"], e["dur"]) for e in slices] == [(1000, 2000), (1200, 8000)]
    assert slices[1]["args"]["unfinished"]


def test_an_export_replaces_no_file_unless_forced(tmp_path):
    out = tmp_path / "out.json"
    out.write_text("precious")
    assert "pass --force" in cli("export", VERSION_1, out).err
    assert out.read_text() == "precious"
    assert events(VERSION_1, out, "--force")
    assert "End it in .json or .html" in cli("export", VERSION_1, tmp_path / "out.png").err
    assert "There is no folder" in cli("export", VERSION_1, tmp_path / "no/out.json").err


def test_thinning_keeps_the_spikes():
    curve = samples.Curve()
    for step in range(20 * samples.MOST_BUCKETS):
        curve.add(step, {777: 9.0, 12345: -9.0}.get(step, step % 3))
    assert {(777, 9.0), (12345, -9.0)} < set(curve.points())
    assert len(curve.points()) <= 2 * samples.MOST_BUCKETS


def test_a_page_without_plotly_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly.io", None)
    assert "pip install plotly" in cli("export", VERSION_1, tmp_path / "out.html").err


def test_importing_evtrain_loads_no_reader():
    loaded = run_python("-c", "import sys, evtrain.cli; print(*sys.modules)").stdout.split()
    assert "evtrain.trace.pack" in loaded
    assert not {"plotly", "evtrain.trace.reader", "evtrain.trace.page"} & set(loaded)


@pytest.fixture
def page(tmp_path):
    traced(tmp_path, veto("pre_step", once=2, name=MARKUP)(lambda event: MARKUP))
    assert cli("export", tmp_path, tmp_path / "page.html").status == 0
    return tmp_path / "page.html"


def test_the_page_stands_alone_and_holds_no_markup_of_users(page):
    text = page.read_text()
    assert "<img src=x" not in text
    assert html.escape(MARKUP, quote=False) in text
    outside_scripts = re.sub(r"(?s)(<script[^>]*>).*?</script>", r"\1", text)
    assert not re.search(r"<[^>]*\b(src|href)=", outside_scripts)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_the_page_and_shows_users_text_as_text(page, tmp_path):
    hover = "<script>Plotly.Fx.hover('curves', [{curveNumber: 2, pointNumber: 0}], 'xy3')</script>"
    page.write_text(page.read_text() + hover)
    offline = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    offline += ["--disable-quic", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    browser = ["chromium", "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    dump = [*browser, *offline, *as_root, "--virtual-time-budget=5000", "--dump-dom", page.as_uri()]
    document = subprocess.run(dump, capture_output=True, text=True, check=True, timeout=120).stdout
    drawn = re.sub(r"(?s)<script.*?</script>", "", document)
    assert drawn.count('class="trace scatter') == 3
    assert 'class="trace bars"' in drawn
    label = re.search(r'(?s)<g class="hovertext".*?</g>', drawn)[0]
    assert (
        MARKUP
        in html.unescape(re.sub(r"<text[^>]*>|</?tspan[^>]*>", "", label)).split("</path>")[-1]
    )
    assert "<title>Trace of" in drawn
