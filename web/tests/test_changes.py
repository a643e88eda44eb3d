"""Cancels and retries, and what the page says when they or the master fail."""

import re
import signal
import subprocess

from pages import card, confirm, rows, state, wait_for_redraw
from playwright.sync_api import expect


def test_a_skipped_step_says_so_and_its_retry_gets_the_command_lines_answer(page, cluster, tmp_path):
    steps = "[[step]]\nname = 'build'\ncommand = ['false']\n[[step]]\nname = 'ship'\nafter = ['build']\n"
    (tmp_path / "job.toml").write_text(steps + "command = ['true']")
    job = cluster.kaon("submit", "--file", tmp_path / "job.toml")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(rows(page, "Steps").locator(".badge")).to_have_text(["failed", "skipped"])
    page.get_by_role("link", name="ship").click()
    expect(state(page)).to_have_text("skipped")
    expect(card(page, "Why it was skipped")).to_contain_text(f"kaon retry {job}")
    confirm(page, "Retry")
    expect(page.get_by_role("status")).to_contain_text("stays skipped")
    retry = [cluster.program, "retry", f"{job}/ship"]
    answer = subprocess.run(retry, env=cluster.env(), capture_output=True, text=True).stderr
    expect(page.get_by_role("status").locator("span")).to_have_text(
        answer.removeprefix("error:").replace("`", "")
    )


def test_a_cancel_that_the_network_loses_is_not_said_to_go_on(page, cluster):
    job = cluster.submit("sleep 600")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    page.route("**/cancel", lambda route: route.abort(), times=1)
    confirm(page, "Cancel")
    expect(page.get_by_role("status")).to_contain_text(
        "may or may not have taken effect, and won't be sent again"
    )
    wait_for_redraw(page)
    expect(page.get_by_role("status")).to_contain_text(f"cancel of job {job} was not confirmed")
    expect(page.get_by_role("alert")).to_have_count(0)
    assert cluster.state(job) in ("waiting", "running")
    confirm(page, "Cancel")
    expect(state(page)).to_have_text("canceled")
    expect(page.get_by_role("status")).to_have_count(0)


def test_data_is_marked_stale_while_the_master_hangs(page, cluster):
    cluster.master.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"doesn't answer.*stale, from \d"))
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    cluster.master.send_signal(signal.SIGCONT)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("main")).to_have_css("filter", "none")
    page.get_by_role("button", name="Pause").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"^Paused.*stale"))

    page.route("**/api/**", lambda route: route.abort())
    page.get_by_role("link", name="Jobs", exact=True).click()
    expect(page.locator("main")).to_be_empty()


def test_a_task_follows_a_retry_from_elsewhere(page, cluster, tmp_path):
    job = cluster.finish(f"cat {tmp_path}/file")
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    expect(state(page)).to_have_text("failed")
    (tmp_path / "file").write_text("found")
    cluster.kaon("retry", job)
    expect(state(page)).to_have_text("succeeded")
    expect(card(page, "stdout").locator("pre")).to_have_text("found")
    expect(card(page, "stderr")).to_contain_text("Nothing was written")


def test_failures_go_on_past_a_thousand(page, cluster):
    job = cluster.finish("false", "--count", "1015")
    page.goto(f"{cluster.url}/#/jobs/{job}?failures=990")
    for place in ["991 to 1,000", "1,001 to 1,010"]:
        expect(card(page, "Failures")).to_contain_text(f"{place} of 1,015")
        card(page, "Failures").get_by_role("link", name="Next page").click()
    expect(rows(page, "Failures")).to_have_count(5)
    expect(card(page, "Failures").get_by_role("link", name="Next page")).to_have_count(0)


def test_a_retry_from_the_second_page_leads_to_the_first(page, cluster, tmp_path):
    job = cluster.finish(f"[ -e {tmp_path}/go ] && [ {{index}} -gt 2 ]", "--count", "25")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    for name, count in [("Results", 5), ("Failures", 10)]:
        card(page, name).get_by_role("link", name="Next page").click()
        expect(card(page, name).get_by_role("link", name="First page")).to_be_visible()
        expect(rows(page, name)).to_have_count(count)
    (tmp_path / "go").touch()
    confirm(page, "Retry")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuetext", "22 succeeded, 3 failed")
    expect(rows(page, "Failures")).to_have_count(3)
    expect(rows(page, "Results")).to_have_count(20)
    expect(page.get_by_role("link", name="First page")).to_have_count(0)


def test_back_closes_a_dialog_and_cancels_nothing(page, cluster):
    job, posts = cluster.submit("sleep 600", "--name", "slow"), []
    page.on("request", lambda request: request.method == "POST" and posts.append(request.url))
    card(page, "Newest jobs").get_by_role("link", name="slow").click()
    expect(state(page)).to_have_text("running")
    page.get_by_role("button", name="Cancel", exact=True).click()
    page.get_by_role("button", name="Cancel job").focus()
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    wait_for_redraw(page)
    assert (posts, cluster.state(job)) == ([], "running")
