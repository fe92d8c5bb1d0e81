"""The page in real Chromium, with the network off."""

import contextlib
import itertools
import re
import shutil
from dataclasses import replace

import pytest
from click.testing import CliRunner

import refimpl as ri
from parity_tests.report.runs import CLIENTS, DIGITS, RECIPE, run, traced, ward, wards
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


def command(*words, status=0):
    result = CliRunner().invoke(main, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def checked(trace, folder, status):
    trace.save(folder / "run.trace")
    command("check", folder / "run.trace", "--report", folder / "run.html", status=status)
    return folder / "run.html"


def rows(page, table):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(f"#{table} tr").evaluate_all(cells)


def visible(page, selector):
    """The texts that show, after checking that none is printed over another."""
    shown = page.locator(selector).evaluate_all(
        """all => all.filter(text => getComputedStyle(text).visibility === "visible")
            .map(text => [text.textContent, text.getBoundingClientRect().toJSON()])"""
    )
    for (one, a), (other, b) in itertools.combinations(shown, 2):
        across = min(a["right"], b["right"]) - max(a["left"], b["left"])
        down = min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])
        assert min(across, down) <= 3, (one, other)
    return [text for text, _ in shown]


def zoom_in_and_out(page, chart):
    """The range of the y axis after a drag, and after a double-click."""
    plot = page.locator(f"#{chart} .nsewdrag").first
    plot.hover(position={"x": 30, "y": 30})
    box = plot.bounding_box()
    axis = f"document.getElementById('{chart}')._fullLayout.yaxis"
    top = page.evaluate(f"{axis}.range[1]")
    page.mouse.down()
    page.mouse.move(box["x"] + 180, box["y"] + 100, steps=3)
    page.mouse.up()
    page.wait_for_function(f"() => {axis}.range[1] < {top}")
    zoomed = page.evaluate(f"{axis}.range")
    for _ in range(10):  # plotly times the clicks itself, and a busy machine can part them
        page.wait_for_timeout(400)
        if (whole := page.evaluate(f"{axis}.range")) != zoomed:
            break
        page.mouse.dblclick(box["x"] + 30, box["y"] + 30)
    return zoomed, whole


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

        page.locator("#slider").press("End")
        for name in ("paths", "updates"):
            zoomed, whole = zoom_in_and_out(page, name)
            assert whole == limits(figures[name].frames[-1]) != limits(figures[name].frames[0])
            assert zoomed[1] < whole[1]


def limits(frame):
    return list(frame.layout.yaxis.range)


def test_the_page_says_who_was_dropped_in_which_round(browser, tmp_path):
    clients = {k: DIGITS[10 * k : 10 * k + 10] for k in range(8)}
    run(clients=clients, rounds=5, nan={1: clients, 3: [7]}).write(tmp_path / "run.html")
    with opened(browser, tmp_path / "run.html", 360) as page:
        everyone, one = page.locator(".notes li").all_inner_texts()
        assert everyone.startswith(
            "In round 1, all 8 clients (0, 1, 2, 3, 4, 5, 6, 7) were dropped"
        )
        assert one.startswith("In round 3, client 7 was dropped")
        table = rows(page, "rounds")
        assert table[2][:2] == ["1", "-"]
        assert "rejected the round" in table[3][0]
        assert page.locator("#loss .scatterlayer .trace").first.locator(".js-line").count() == 2
        assert "round rejected" in visible(page, "#loss .legendtext")
        for dropped in (8, 0, 1, 0):
            page.locator("#slider").press("ArrowRight")
            assert visible(page, "#updates .bartext") == ["dropped"] * dropped


def test_the_page_of_a_table_has_the_terminals_figures_and_readable_names(browser, tmp_path):
    kinds = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    lines = [
        ",".join(map(str, [client, kinds[y], *x.ravel()]))
        for client, own in wards(12).items()
        for x, y in zip(own.x, own.y, strict=True)
    ]
    header = ",".join(["site", "kind", *(f"p{k}" for k in range(64))])
    (tmp_path / "t.csv").write_text("\n".join([header, *lines]))
    flags = ["--client", "site", "--label", "kind", "--model", "softmax", "--rounds", 3]
    said = command("train", "--data", tmp_path / "t.csv", *flags, "--report", tmp_path / "run.html")
    printed = [line.split() for line in said.splitlines() if re.match(r" +\d ", line)]
    with opened(browser, tmp_path / "run.html", 360) as page:
        headings, *table = rows(page, "rounds")
        assert headings[1:5] == ["train loss", "train accuracy", "test loss", "test accuracy"]
        assert [row[:5] for row in table] == [[row[0], *row[2:]] for row in printed]
        test = page.evaluate("document.getElementById('loss').data.find(l => l.name === 'test')")
        drawn = [[str(x), f"{y:.4f}"] for x, y in zip(test["x"], test["y"], strict=True)]
        assert drawn == [[row[0], row[4]] for row in printed]

        short = [f"…{k:03}…" for k in range(12)]
        assert visible(page, "#updates .xtick text") == short
        assert visible(page, "#labels .xtick text") == sorted(kinds)
        assert (
            {"old", "new"} < set(visible(page, "#paths .textpoint text")) <= {"old", "new", *short}
        )


def test_names_stay_text_in_the_page_the_labels_and_the_hover_boxes(browser, tmp_path):
    model = ri.Model([ri.Flatten(), ri.Dense(10, "softmax", name=MARKUP[0])], input_shape=(8, 8, 1))
    clients = {name: DIGITS[10 * k : 10 * k + 10] for k, name in enumerate(MARKUP)}
    text = " ".join(MARKUP)
    nan = {1: MARKUP}
    run(ri.FedAvg(model), clients, compared=True, nan=nan, class_names=MARKUP).write(
        tmp_path / "run.html",
        title=text,
        findings=[text, text],
        causes=[Cause(text, text, text, (text,))],
        facts={text: text},
    )
    with opened(browser, tmp_path / "run.html") as page:
        assert page.title() == text
        assert page.locator("main").text_content().count(text) == 9
        assert page.locator("main").text_content().count(", ".join(MARKUP)) == 2
        assert rows(page, "rounds")[1][1] == f"{MARKUP[0]}/kernel"
        assert page.locator("#labels .xtick text").all_text_contents() == [*MARKUP, *"56789"]
        for ticks in ["#labels .ytick text", "#updates .xtick text"]:
            assert page.locator(ticks).all_text_contents() == MARKUP
        assert set(MARKUP) <= set(page.locator("#paths .textpoint").all_text_contents())
        assert page.locator("#tensors .ytick text").first.text_content() == f"{MARKUP[0]}/kernel"
        for row, name in enumerate(MARKUP):
            page.evaluate(f"Plotly.Fx.hover('labels', {{xval: 0, yval: {row}}})")
            page.locator(
                "#labels .hovertext", has_text=f"client {name}, class {MARKUP[0]}"
            ).wait_for()
        page.locator("#slider").press("ArrowRight")
        assert page.locator("#updates .xtick text").all_text_contents() == MARKUP


def test_a_notebook_figures_own_slider_works(browser, tmp_path):
    figure = run().figures()["paths"]
    drawn = "document.body.classList.add('drawn')"
    figure.write_html(tmp_path / "figure.html", div_id="paths", auto_play=False, post_script=drawn)
    with opened(browser, tmp_path / "figure.html") as page:
        rail = page.locator(".slider-rail-touch-rect")
        rail.click(position={"x": rail.bounding_box()["width"] - 5, "y": 10})
        step = figure.frames[-1].data[-1].x[1]
        page.wait_for_function(f"document.getElementById('paths').data.at(-1).x[1] === {step}")
        low, high = limits(figure.frames[-1])
        page.wait_for_function(f"document.getElementById('paths').layout.yaxis.range[1] === {high}")
        assert zoom_in_and_out(page, "paths")[1] == [low, high]


def test_the_page_of_a_check_names_the_cause_and_shows_its_evidence(browser, tmp_path):
    with opened(
        browser, checked(traced(RECIPE, CLIENTS, 1, weighting="uniform"), tmp_path, 1)
    ) as page:
        assert page.locator("h1").inner_text().startswith("MISMATCH")
        assert page.locator(".cause h2").all_inner_texts() == ["unweighted-mean"]
        expected, used = page.evaluate("document.getElementById('shares').data.map(bar => bar.y)")
        assert expected == pytest.approx([5 / 9, 1 / 9, 3 / 9], rel=1e-4)
        assert used == pytest.approx([1 / 3] * 3, rel=1e-4)


def test_the_client_that_check_blames_comes_first_of_a_hundred(browser, tmp_path):
    trace = traced(RECIPE, wards(100), 1, lambda sent: [u for u in sent if u.client != ward(83)])
    with opened(browser, checked(trace, tmp_path, 1), 360) as page:
        assert visible(page, "#shares .xtick text")[0] == "…083…"
        assert rows(page, "clients")[1] == [ward(83), "0.01", "0", "10"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_client_with_a_wrong_delta_comes_first_too(tmp_path):
    backend, cohort = ri.NumpyBackend(RECIPE), ri.sample_cohort(wards(30))
    state = backend.initialize()
    sent = list(backend.client_updates(state, cohort))
    sent[27] = replace(sent[27], delta=sent[27].delta.map(lambda array: -array))
    trace = ri.Trace(state, RECIPE)
    deltas = {update.client: update.delta for update in sent}
    trace.add(cohort, backend.server_update(state, sent).state, client_deltas=deltas)
    table = checked(trace, tmp_path, 1).read_text(encoding="utf-8").partition('id="clients"')[2]
    assert re.search("<td>(.*?)<", table)[1] == ward(27)
    assert table.count("its delta differs") == 1


@pytest.mark.parametrize(("multiplier", "verdict"), [(0.5, "consistent"), (0.05, "mismatch")])
def test_an_audit_shows_the_noise_against_its_claim(browser, tmp_path, multiplier, verdict):
    seed = 918273645
    claim = replace(RECIPE, aggregator=ri.GaussianDP(0.5, 30, 0.02, seed=seed), weighting="uniform")
    trace = traced(claim, wards(30), aggregator=ri.GaussianDP(multiplier, 30, 0.02, seed=seed))
    with opened(browser, checked(trace, tmp_path, int(verdict == "mismatch")), 360) as page:
        assert page.locator(".verdict").text_content() == verdict
        claimed, (low, high), _ = page.evaluate(
            "document.getElementById('noise').data.map(t => t.x)"
        )
        assert claimed == [0.5]
        assert 0.8 * multiplier < low < multiplier < high < 1.2 * multiplier
        assert "no proof of privacy" in page.locator("main").inner_text()
        assert visible(page, "#gap .legendtext") == [verdict]

    run(replace(claim, aggregator=ri.Zeroing(9.0, claim.aggregator))).write(tmp_path / "own.html")
    text = (tmp_path / "own.html").read_text(encoding="utf-8")
    assert "GaussianDP(0.5" in text
    assert "The noise does not protect this page" in text
    assert str(seed) not in text


def test_a_long_table_is_folded_and_has_every_round(browser, tmp_path):
    clients = {"a": DIGITS[:1]}
    run(clients=clients, rounds=2500, nan={2222: clients}, details=False).write(
        tmp_path / "run.html"
    )
    with opened(browser, tmp_path / "run.html", 360) as page:
        assert [row[0] for row in rows(page, "rounds") if row[0].isdigit()] == [
            *map(str, range(2500))
        ]
        assert page.locator("summary").count() <= 20
        assert not page.locator(".remark").is_visible()
        page.locator("summary", has_text="Rounds 2200 to 2399 (1 remark)").click()
        assert "client a was dropped" in page.locator(".remark").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
