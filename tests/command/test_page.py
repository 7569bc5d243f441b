"""The HTML report, in headless Chromium."""

import os
import pickle

import pytest
from chromium import PROGRAM, Chromium

from command import HEADER, MIB, TRACES, output

# CI installs the browser, so there its absence is a failure.
pytestmark = pytest.mark.skipif(not PROGRAM and not os.environ.get("CI"), reason="Chromium is not installed")

HOSTILE = "<img src=x onerror=console.error(1)><!--<script>&amp;\"'%DATA%"
FRAME = "</script><script>console.error(2)</script>"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    frames = [{"name": FRAME, "filename": "/job/\udcff.py", "line": 7}]
    live = {"size": 30 * MIB, "requested_size": 30 * MIB, "state": "active_allocated", "frames": frames}
    blocks = [live, {"size": 70 * MIB, "state": "inactive"}]
    snapshot = {"segments": [{"address": 1 << 40, "total_size": 100 * MIB, "blocks": blocks}]}
    snapshot["device_traces"] = [[{"action": "oom", "size": 80 * MIB, "stream": 0, "device_free": 20 * MIB}]]
    (folder / f"{HOSTILE}.pickle").write_bytes(pickle.dumps(snapshot))
    (folder / "empty.csv").write_text(HEADER)
    traces = [TRACES / "streams_serving.csv.gz", folder / f"{HOSTILE}.pickle", folder / "empty.csv"]
    output(
        "compare", *traces, "--allocators", "tallyalloc,torch-expandable", "--least-cap", "--html", folder / "p.html"
    )
    return folder / "p.html"


@pytest.fixture(scope="module")
def browser():
    with Chromium() as chromium:
        yield chromium


@pytest.fixture
def tab(browser, page):
    browser.open(page)
    yield browser
    assert browser.reported("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded") == []
    urls = {event["request"]["url"] for event in browser.reported("Network.requestWillBeSent")}
    assert {url for url in urls if not url.startswith("data:")} == {page.as_uri()}


def choose(tab, index):
    tab.evaluate(f"document.getElementById('trace').value = {index}")
    tab.evaluate("document.getElementById('trace').dispatchEvent(new Event('change'))")


def text(tab, selector):
    return tab.evaluate(f"document.querySelector({selector!r}).textContent").replace("\u00a0", " ")


def pixels(tab, selector, colour):
    """How many of a canvas's pixels have one of the theme's colours."""
    return tab.evaluate(f"""(() => {{
        const canvas = document.querySelector({selector!r});
        const wanted = parseInt(getComputedStyle(canvas).getPropertyValue("--{colour}").trim().slice(1), 16);
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        const {{data}} = copy.getImageData(0, 0, canvas.width, canvas.height);
        let found = 0;
        for (let i = 0; i < data.length; i += 4) found += (data[i] << 16 | data[i + 1] << 8 | data[i + 2]) === wanted;
        return found;
    }})()""")


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (1200, "dark"), (360, "light")])
def test_every_chart_is_drawn_and_the_page_fits_the_screen(tab, page, width, scheme):
    tab.open(page, width, scheme)
    assert tab.evaluate("document.documentElement.dataset.theme") == scheme
    for canvas, colour in [("#timeline", "line-1"), ("#waste", "stuck"), ("#maps canvas", "live"), ("#sizes", "live")]:
        assert pixels(tab, canvas, colour) > 100, canvas
    assert "torch-expandable (model)8.95 GiB40.1%" in text(tab, "#results")
    for index in range(3):
        choose(tab, index)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_text_from_a_trace_stays_text(tab):
    choose(tab, 1)
    assert text(tab, "h1") == HOSTILE
    assert HOSTILE in text(tab, "#matrix") and HOSTILE in text(tab, "#trace")
    assert FRAME in text(tab, "#verdict") and FRAME in text(tab, "#holders li")
    tab.point("#maps canvas:last-child", 0.1)
    assert FRAME in text(tab, "#tip")
    assert tab.evaluate("[document.images.length, document.scripts.length]") == [0, 3]


def test_pointing_shows_figures_and_dragging_zooms(tab):
    tab.point("#timeline", 0.98)
    assert " 8.95\u00a0GiB  torch-expandable (model)" in tab.evaluate(
        "Chart.getChart('timeline').tooltip.body.map(it => it.lines[0])"
    )
    span = "(({min, max}) => max - min)(Chart.getChart('timeline').scales.x)"
    whole = tab.evaluate(span)
    tab.point("#timeline", 0.4, 0.6)
    assert 0.15 < tab.evaluate(span) / whole < 0.25
    tab.evaluate("document.querySelector('#timeline-zoom :last-child').click()")
    assert tab.evaluate(span) == whole

    choose(tab, 1)
    recorded = "#maps canvas:last-child"
    tab.point(recorded, 0.5)
    assert text(tab, "#tip").startswith("Partly used: 70.00 MiB")
    tab.point(recorded, 0.01, 0.2)
    assert (pixels(tab, recorded, "partly"), pixels(tab, recorded, "live") > 10000) == (0, True)


def test_a_job_that_ran_out_is_shown_at_the_failed_request(tab):
    assert text(tab, ".moment") == "the peak"
    choose(tab, 1)
    assert text(tab, ".moment") == "the failed request"
    assert "in 120.00 MiB" in text(tab, "#needs")


def test_the_button_changes_the_theme(tab):
    background = "getComputedStyle(document.body).backgroundColor"
    light = tab.evaluate(background)
    tab.evaluate("document.getElementById('theme').click()")
    assert tab.evaluate(background) != light
    assert pixels(tab, "#sizes", "live") > 100
