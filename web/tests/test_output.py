"""What tasks and services write."""

import re

from pages import card, rows, state, wait_for_redraw
from playwright.sync_api import expect


def wait_for_file(path):
    return f"until [ -e {path} ]; do sleep 0.01; done"


def test_the_last_line_is_shown_also_of_output_that_was_streamed(page, cluster, tmp_path):
    words = r"echo out; printf 'first\n\033[31mno such file\033[0m\n\n' >&2"
    job = cluster.submit(f"{words}; {wait_for_file(tmp_path / 'go')}; exit 1")
    # Once the page shows it, the output is stored, and so it won't be in the task's report.
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    expect(card(page, "stderr")).to_contain_text("no such file")
    (tmp_path / "go").touch()
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(rows(page, "Failures").locator("td").last).to_have_text("no such file")
    expect(rows(page, "Results").locator("td").last).to_have_text("out")


def test_a_long_log_opens_at_its_end_is_followed_and_holds_still_for_a_reader(page, cluster, tmp_path):
    first, second = (wait_for_file(tmp_path / name) for name in "12")
    job = cluster.submit(f"seq 500000; {first}; seq 99; echo later; {second}; echo last")
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    log = card(page, "stdout").locator(".log")
    is_at_end = (
        "it => Math.abs(it.firstChild.getBoundingClientRect().bottom - it.getBoundingClientRect().bottom) < 2"
    )
    expect(log).to_have_text(re.compile(r"^49\d{4}\s.*\s500000\s*$", re.S))
    assert log.evaluate(is_at_end)
    (tmp_path / "1").touch()
    expect(log).to_contain_text("later")
    assert log.evaluate(is_at_end)

    log.evaluate("it => it.scrollBy(0, -500)")
    expect(card(page, "stdout").get_by_text("Held while you read")).to_be_visible()
    (tmp_path / "2").touch()
    expect(state(page)).to_have_text("succeeded")
    wait_for_redraw(page)
    expect(log).not_to_contain_text("last")
    log.evaluate("it => it.scrollBy(0, 500)")
    expect(log).to_contain_text("last")
    card(page, "stdout").get_by_role("link", name="Show more").click()
    expect(log).to_have_text(re.compile(r"^46\d{4}\s"))
    expect(card(page, "stdout")).to_contain_text(f"kaon logs {job} 0")


def test_codes_are_rendered_and_make_nothing_but_text(page, cluster, tmp_path):
    written_and_shown = [
        ("\x1b[1;31m<b>error</b>\x1b[0m plain", "<b>error</b> plain"),
        ("\x1b[38;5;46mindexed \x1b[48;2;1;1;1;38;2;0;0;200mexact\x1b[m.", "indexed exact."),
        (" 10% of all\r 55%\r100%", "100% of all"),
        ("a long line\r\x1b[Kshort\r", "short"),
        ("one 0\ntwo 0\n\x1b[2A\x1b[2Kone 1\n\x1b[5G1", "one 1\ntwo 1"),
        ("\x1b]8;;https://example.com\x1b\\link\x1b]8;;\x07\x1b]0;title\x07", "link"),
        ("\x1b[?25l\x1b(Bab\bc\x07\x00\té", "ac\té"),
        ("\x1b[999999999Cfar", " " * 200 + "far"),
        ("cut\x1b[3", "cut"),
    ]
    (tmp_path / "written").write_bytes("\n".join(written for written, _ in written_and_shown).encode())
    job = cluster.finish(f"cat {tmp_path}/written")
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    log = card(page, "stdout").locator("pre")
    assert log.text_content() == "".join(f"{shown}\n" for _, shown in written_and_shown)
    assert log.evaluate("it => [...it.querySelectorAll('*')].map(it => it.outerHTML)") == [
        '<span class="bold red">&lt;b&gt;error&lt;/b&gt;</span>',
        '<span class="green">indexed </span>',
        '<span class="blue">exact</span>',
    ]
    expect(log.locator(".red")).to_have_css("color", "rgb(184, 31, 58)")


def test_a_service_leads_to_its_instances_and_follows_their_logs(page, cluster, tmp_path):
    script = f"seq 50000; echo oops >&2; {wait_for_file(tmp_path / 'go')}; echo later; sleep 600"
    cluster.kaon("service", "start", "web", "--instances", "2", "--", "sh", "-c", script)
    page.get_by_role("link", name="Services").click()
    card(page, "By name").get_by_role("link", name="web").click()
    expect(rows(page, "Instances")).to_have_text([re.compile("running.*node-1")] * 2)
    rows(page, "Instances").last.get_by_role("link", name="Logs").click()
    expect(page.get_by_role("heading", name="Instance 1")).to_be_visible()
    expect(card(page, "stdout").locator("pre")).to_have_text(re.compile(r"^4\d{4}\s.*\s50000\s*$", re.S))
    expect(card(page, "stderr").locator("pre")).to_have_text("oops")
    (tmp_path / "go").touch()
    expect(card(page, "stdout")).to_contain_text("later")
