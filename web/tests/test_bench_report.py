"""The HTML report of `kaon bench history`."""

import json
import random
import subprocess

import pytest
from conftest import program
from playwright.sync_api import expect

HOSTILE = '</script><img src=x onerror="document.title=1"> &amp;'


@pytest.fixture
def report(browser, tmp_path):
    """A report of three benchmarks. Its test fails if a script throws, or the page loads anything."""
    noise, history, html = random.Random(1), tmp_path / "history.jsonl", tmp_path / "report.html"
    with history.open("w") as file:
        for commit in range(120):
            levels = {"parse": 1.1 if commit >= 70 else 1, "steady": 1, HOSTILE: 0.8 if commit >= 30 else 1}
            for name, level in levels.items():
                value = 0.02 * level * noise.gauss(1, 0.01)
                record = {"version": 1, "name": name, "commit": f"c{commit}", "host": HOSTILE, "value": value}
                record["committed_at"] = commit * 86400
                record["quartiles"] = [value * factor for factor in (0.9, 0.99, 1, 1.01, 1.2)]
                print(json.dumps(record), file=file)
    subprocess.run([program("kaon"), "bench", "history", history, "--html", html], check=True)
    page, faults, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: faults.append(line.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(html.as_uri())
    yield page
    page.close()
    assert (faults, urls) == ([], [html.as_uri()])


def section(report, name):
    return report.locator("section").filter(has=report.get_by_role("heading", name=name, exact=True))


def test_a_change_is_listed_and_drawn_at_its_commit(report):
    newest = report.locator("tbody tr").first
    expect(newest).to_contain_text("c70")
    expect(newest.locator(".worse")).to_contain_text("%")
    newest.get_by_role("link", name="parse").click()
    parse = section(report, "parse")
    expect(parse).to_be_in_viewport()
    extent = "it => { const { x, y, width, height } = it.getBBox(); return { x, y, width, height } }"
    values, change, earlier, current = (
        parse.locator(shape).evaluate(extent) for shape in (".values", ".change", ".earlier", ".current")
    )
    assert (change["x"] - values["x"]) / values["width"] == pytest.approx(69.5 / 119, abs=0.002)
    assert current["width"] > 50 and current["y"] + current["height"] < earlier["y"]
    expect(section(report, "steady").locator(".change")).to_have_count(0)


def test_the_pointer_and_the_keys_show_a_commit(report):
    chart, readout = (section(report, "parse").locator(part) for part in ("svg", "output"))
    chart.hover(position={"x": 5, "y": 50})
    expect(readout).to_contain_text("c0 on 1970-01-01: ")
    chart.press("ArrowRight")
    expect(readout).to_contain_text("c1 on 1970-01-02: ")
    expect(readout).to_contain_text(" ms")


def test_the_filter_narrows_trends_and_changes_and_a_name_stays_text(report):
    expect(section(report, HOSTILE)).to_be_visible()
    expect(report.locator("img")).to_have_count(0)
    report.get_by_label("Only benchmarks with changes").check()
    expect(report.locator("section:visible")).to_have_count(2)
    report.get_by_label("Filter").fill("PARSE")
    expect(report.locator("section:visible h3")).to_have_text(["parse"])
    expect(report.locator("tbody tr:visible")).to_have_count(1)
    report.set_viewport_size({"width": 375, "height": 700})
    assert report.evaluate("document.documentElement.scrollWidth") <= 375
