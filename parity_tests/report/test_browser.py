"""The page in real Chromium, with the network off."""

import contextlib
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.report.runs import CLIENTS, DIGITS, RECIPE, run
from refimpl.checking.findings import Cause
from refimpl.cli.main import main

pytestmark = pytest.mark.browser

MARKUP = ["<b>bold</b>", "</script><h1>", "R&amp;D $x$", '%{y} "é"', "{{ 7*7 }}"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = [*filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))]
    assert found, 'Chromium is not on PATH. Install it, or deselect with -m "not browser".'
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found[0])


@contextlib.contextmanager
def opened(browser, path, width=1280):
    """Fails on any error in the page, and on any request but that for the page itself."""
    with browser.new_context(viewport={"width": width, "height": 800}, offline=True) as context:
        page, errors, requests = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda said: errors.append(said.text) if said.type == "error" else None)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_selector("body.drawn", timeout=120_000)
        yield page
        assert not errors
        assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [
            path.as_uri()
        ]


@pytest.mark.parametrize("width", [1280, 360])
def test_every_chart_is_drawn_and_fits_and_the_verdict_comes_first(browser, tmp_path, width):
    cause = Cause("update-scaled", "Seen here.", "Fix so.", ("a_very_long_name" * 10,))
    run(compared=True).write(tmp_path / "run.html", verdict="mismatch", causes=[cause])
    with opened(browser, tmp_path / "run.html", width) as page:
        assert page.locator("h1").inner_text().startswith("MISMATCH")
        assert page.locator(".cause").bounding_box()["y"] < 300
        assert (
            page.locator("figure").count() == page.locator("figure:has(.trace, .hm)").count() == 9
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_slider_moves_both_client_charts(browser, tmp_path):
    history = run(rounds=50, planned=50)
    history.write(tmp_path / "run.html")
    figures = history.figures()
    with opened(browser, tmp_path / "run.html") as page:
        for key, index in [("End", -1), ("Home", 0), ("ArrowRight", 1)]:
            page.locator("#slider").press(key)
            for name, trace in [("paths", -1), ("updates", 0)]:
                frame = figures[name].frames[index]
                assert page.locator("#round").inner_text() == frame.name
                drawn = page.evaluate(f"document.getElementById('{name}').data.at({trace})")
                assert drawn["y"] == list(frame.data[trace].y)
                assert drawn.get("x") == (frame.data[trace].x and list(frame.data[trace].x))


def test_names_stay_text_in_the_page_the_labels_and_the_hover_boxes(browser, tmp_path):
    model = ri.Model([ri.Flatten(), ri.Dense(10, "softmax", name=MARKUP[0])], input_shape=(8, 8, 1))
    clients = {name: DIGITS[10 * k : 10 * k + 10] for k, name in enumerate(MARKUP)}
    text = " ".join(MARKUP)
    run(ri.FedAvg(model), clients, compared=True).write(
        tmp_path / "run.html",
        title=text,
        findings=[text, text],
        causes=[Cause(text, text, text, (text,))],
        facts={text: text},
    )
    with opened(browser, tmp_path / "run.html") as page:
        assert page.title() == text
        assert page.locator("main").text_content().count(text) == 9
        for ticks in ["#labels .ytick text", "#updates .xtick text"]:
            assert page.locator(ticks).all_text_contents() == MARKUP
        assert set(MARKUP) <= set(page.locator("#paths .textpoint").all_text_contents())
        assert page.locator("#tensors .ytick text").first.text_content() == f"{MARKUP[0]}/kernel"
        for row, name in enumerate(MARKUP):
            page.evaluate(f"Plotly.Fx.hover('labels', {{xval: 0, yval: {row}}})")
            page.locator("#labels .hovertext", has_text=f"client {name}, class 0").wait_for()


def test_a_notebook_figures_own_slider_works(browser, tmp_path):
    figure = run().figures()["paths"]
    drawn = "document.body.classList.add('drawn')"
    figure.write_html(tmp_path / "figure.html", div_id="paths", auto_play=False, post_script=drawn)
    with opened(browser, tmp_path / "figure.html") as page:
        rail = page.locator(".slider-rail-touch-rect")
        rail.click(position={"x": rail.bounding_box()["width"] - 5, "y": 10})
        step = figure.frames[-1].data[-1].x[1]
        page.wait_for_function(f"document.getElementById('paths').data.at(-1).x[1] === {step}")


def test_the_page_of_a_check_names_the_cause_and_shows_its_evidence(browser, tmp_path):
    backend = ri.NumpyBackend(replace(RECIPE, weighting="uniform"))
    state, cohort = backend.initialize(), ri.sample_cohort(CLIENTS)
    trace = ri.Trace(state, RECIPE)
    trace.add(cohort, backend.next(state, cohort).state)
    trace.save(tmp_path / "run.trace")
    command = ["check", str(tmp_path / "run.trace"), "--report", str(tmp_path / "run.html")]
    assert CliRunner().invoke(main, command, catch_exceptions=False).exit_code == 1
    with opened(browser, tmp_path / "run.html") as page:
        assert page.locator("h1").inner_text().startswith("MISMATCH")
        assert page.locator(".cause h2").all_inner_texts() == ["unweighted-mean"]
        expected, used = page.evaluate("document.getElementById('shares').data.map(bar => bar.y)")
        assert expected == pytest.approx([5 / 9, 3 / 9, 1 / 9], rel=1e-4)
        assert used == pytest.approx([1 / 3] * 3, rel=1e-4)
