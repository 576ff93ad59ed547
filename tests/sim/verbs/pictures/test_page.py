import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import tpusim
from support.programs import everyone, replicated, round_trip, rows, save, split_by_hand
from tpusim.channels.findings import Finding
from tpusim.channels.waits import Edge
from tpusim.report.report import ChannelTraffic, Report
from tpusim.verbs.pictures.page import page_bytes

HOSTILE = "</script><!--<script><img src=x onerror=document.title='taken'>\"'&amp;"
# It points at everything in the timeline, presses its buttons, and leaves what it saw in the page.
PROBE = """<script>
const seen = new Set(), box = canvas.getBoundingClientRect();
for (let y = box.top; y < box.bottom; y += 8) for (let x = box.left; x < box.right; x += 3) {
  canvas.dispatchEvent(new PointerEvent("pointermove", { clientX: x, clientY: y }));
  if (!tip.hidden) seen.add(tip.textContent);
}
for (const id of ["zoom-in", "whole"]) {
  document.getElementById(id).click();
  seen.add(`${id}: ${document.getElementById("shown").textContent}`);
}
const pixels = new Uint32Array(pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer);
seen.add(`has compute: ${pixels.includes(0xffdb6f2f)}, has waits: ${pixels.includes(0xff30a0f0)}`);
document.querySelector("footer").textContent = [...seen].join("\\n");
</script>"""


class Page(HTMLParser):
    """The elements of a page, and the text in each of its sections."""

    def __init__(self, text):
        super().__init__()
        self.elements, self.text, self._section, self._tag = [], {}, "top", ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        self._tag = tag
        if tag in ("section", "footer"):
            self._section = dict(attributes).get("id", tag)

    def handle_data(self, data):
        if self._tag not in ("script", "style"):
            self.text[self._section] = self.text.get(self._section, "") + data

    def assert_inert(self):
        assert not {"img", "link", "iframe", "object"} & {tag for tag, _ in self.elements}
        names = {name for _, attributes in self.elements for name in attributes}
        assert not {name for name in names if name in ("src", "href") or name.startswith("on")}


def in_chromium(path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    words = [f"--{flag}" for flag in (*flags.split(), "disable-sync", "dump-dom", "enable-logging=stderr")]
    words += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words += ["--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=1200,900", f"--user-data-dir={path}.profile"]
    done = subprocess.run([chromium, *words, path.as_uri()], capture_output=True, text=True, check=True, timeout=120)
    # Errors go to the console, and whatever the page's policy refused. So does a note on fonts, on a busy machine.
    assert [line for line in done.stderr.splitlines() if "CONSOLE" in line and "Slow network" not in line] == []
    return Page(done.stdout)


@pytest.fixture
def hostile_page(tmp_path):
    def body(g, x):
        on_host = g.Sin(g.Square(x), host="0")
        return g.CrossReplicaSum(g.Exp(on_host), everyone(g, 2), name=HOSTILE)

    graph = save(replicated(body), tmp_path)
    assert tpusim.run(graph, fetch="y", inputs=rows(), html=tmp_path / "page.html").ok
    return tmp_path / "page.html"


def test_a_runs_page_has_its_figures(tmp_path):
    report = tpusim.run(save(round_trip(), tmp_path), fetch="y", inputs=rows(), steps=8, html=tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    page = Page(text)
    assert list(page.text) == ["top", "findings", "timeline", "time", "memory", "channels", "placement", "footer"]
    assert "ok 2 cores of v3-8" in page.text["top"]
    assert report.findings[0].message.splitlines()[0] in page.text["findings"]
    assert f"host wait {report.time['host_wait'] / sum(report.time.values()):.0%}" in page.text["time"]
    assert f"{report.channels[0].key}32384 B" in page.text["channels"]
    assert not re.search(r"https?:|url\((?!#)|@import", text)
    page.assert_inert()


def test_a_hang_draws_an_arrow_for_each_wait(tmp_path):
    graph = save(split_by_hand(lambda g, receive, send: [send(receive("other"))]), tmp_path)
    report = tpusim.run(graph, fetch="y", target="host", inputs=rows(1), html=tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert sum(attributes.get("class") == "edge" for _, attributes in page.elements) == len(report.waits) == 2
    assert all(edge.place in page.text["hang"] for edge in report.waits)
    assert "blocked for ever" in page.text["timeline"]


@pytest.mark.parametrize("verb", [tpusim.run, tpusim.compile])
def test_a_compile_error_has_a_page_without_a_timeline(tmp_path, verb):
    graph = save(replicated(lambda g, x: g.StringToNumber(g.AsString(x))), tmp_path)
    assert verb(graph, fetch="y", inputs=rows(), html=tmp_path / "page.html").status == "compile_error"
    page = Page((tmp_path / "page.html").read_text())
    assert "AsString" in page.text["findings"]
    assert "script" not in {tag for tag, _ in page.elements}


def test_an_estimates_page_compares_slices_and_lists_buffers(tmp_path):
    graph = save(round_trip(), tmp_path)
    report = tpusim.estimate(graph, fetch="y", tpu=["v3-8", "v5e-8"], html=tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert "timeline" not in page.text
    assert re.search("v3-8ok.*v5e-8ok", page.text["slices"])
    assert report.largest_buffers[0].type in page.text["memory"]
    assert "The core has 15." in page.text["memory"]


def test_every_text_of_a_report_stays_text():
    report = Report(
        tpu=HOSTILE,
        engine="local",
        status=HOSTILE,
        findings=(Finding(HOSTILE, f"{HOSTILE}\n  fix: {HOSTILE} \udcff\x00"),),
        channels=(ChannelTraffic(HOSTILE, 1, 1),),
        placement={"host": (HOSTILE,), "core": ()},
        waits=(Edge(HOSTILE, "core 0", HOSTILE, HOSTILE),),
    )
    page = Page(page_bytes(report).decode())
    page.assert_inert()
    counts = {section: text.count(HOSTILE) for section, text in page.text.items()}
    assert counts == {"top": 4, "findings": 3, "hang": 4, "channels": 1, "placement": 1, "footer": 0}


def test_chromium_runs_the_page_under_its_policy(hostile_page):
    page = in_chromium(hostile_page)
    assert "Showing all" in page.text["timeline"]
    assert HOSTILE in page.text["time"]


def test_the_timeline_draws_zooms_and_shows_names_as_text_even_without_the_policy(hostile_page):
    text = re.sub(r"<meta http-equiv[^>]*>", "", hostile_page.read_text())
    hostile_page.write_text(text.replace("</body>", f"{PROBE}</body>"))
    page = in_chromium(hostile_page)
    page.assert_inert()
    seen = page.text["footer"]
    assert re.search(rf"core 1: collective, [\d.]+ us\nCrossReplicaSum '{re.escape(HOSTILE)}'\n12 B", seen)
    assert "host 0: host op" in seen
    half, whole = map(float, re.search(r"zoom-in: Showing ([\d.]+) us of ([\d.]+) us", seen).groups())
    assert half == pytest.approx(whole / 2, rel=0.01)
    assert "whole: Showing all" in seen
    assert "has compute: true, has waits: true" in seen
