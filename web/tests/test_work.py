"""What an operator looks for: all work, one agent's, a job among many, why it waits, and usage."""

import re

from pages import card, confirm, figure, rows, sign_in, state
from playwright.sync_api import expect


def test_all_work_is_listed_and_an_admin_cancels_it(page, cluster):
    cluster.kaon("service", "start", "web", "--", "sleep", "600")
    job = cluster.submit("sleep 600", "--name", "batch")
    run = cluster.run("--count", "5", "--", "sleep", "600")
    page.get_by_role("link", name="Work", exact=True).click()
    kinds = rows(page, "By id").locator("[data-title=Kind]")
    expect(kinds).to_have_count(3)
    assert sorted(kinds.all_inner_texts()) == ["job", "run", "service"]
    expect(rows(page, "By id").filter(has_text="service").get_by_role("button")).to_have_count(0)
    confirm(rows(page, "By id").filter(has_text="batch"), "Cancel")
    expect(kinds).to_have_count(2)
    assert cluster.state(job) == "canceled"

    page.get_by_role("link", name="runs").click()
    expect(kinds).to_have_text(["run"])
    rows(page, "By id").get_by_role("link").click()
    expect(figure(page, "Running")).to_have_text("3")
    expect(card(page, "Why it waits")).to_be_visible()
    confirm(page, "Cancel")
    expect(state(page)).to_have_text("ended")
    assert run.wait() != 0


def test_another_user_sees_work_and_can_neither_cancel_it_nor_read_its_logs(visitor, cluster):
    cluster.kaon("service", "start", "web", "--", "sleep", "600")
    cluster.submit("sleep 600")
    sign_in(visitor, cluster.add_user("ada"))
    expect(rows(visitor, "Work")).to_have_count(2)
    expect(visitor.get_by_role("button", name="Cancel")).to_have_count(0)
    visitor.goto(f"{cluster.url}/#/services/web/instances/0")
    expect(visitor.get_by_role("heading", name="Not yours")).to_be_visible()


def test_an_agent_is_found_and_shows_what_runs_there(page, cluster):
    cluster.add_agent("node-2", "--label", "rack=far")
    cluster.submit("sleep 600", "--name", "here", "--on", "name=node-1")
    job = cluster.submit("sleep 600", "--name", "there", "--on", "rack=far", "--count", "3")
    page.goto(f"{cluster.url}/#/agents")
    page.get_by_label("Name or label").fill("=far")
    page.keyboard.press("Enter")
    expect(rows(page, "2 up, 0 lost")).to_have_count(1)
    page.get_by_role("link", name="node-2").click()
    expect(rows(page, "What runs here")).to_have_text([re.compile("there")])
    expect(figure(page, "Cpus")).to_have_text("3 of 4")
    expect(figure(page, "Load")).to_have_text(re.compile(r"\d"))
    page.get_by_role("link", name="there").click()
    expect(rows(page, "On agents now").locator("[data-title=Memory]")).to_contain_text(["iB"] * 3)

    rows(page, "On agents now").get_by_role("link", name="1", exact=True).click()
    expect(figure(page, "Memory")).to_contain_text("iB")
    confirm(page, "Cancel")
    expect(state(page)).to_have_text("canceled")
    assert cluster.state(job) == "running"


def test_jobs_are_searched_and_filtered_and_one_says_why_it_waits(page, cluster):
    cluster.finish("true", "--name", "Nightly build")
    cluster.finish("echo nightly build; false", "--name", "lint")
    cluster.submit("true", "--name", "huge", "--cpus", "64")
    page.goto(f"{cluster.url}/#/jobs")
    names, search = rows(page, "Newest first").get_by_role("link"), page.get_by_label("Name or command")
    expect(names).to_have_count(3)
    search.fill("nightly b")
    search.press("Enter")
    expect(names).to_contain_text(["lint", "Nightly build"])
    expect(names).to_have_count(2)
    page.get_by_role("link", name="failed").click()
    expect(names).to_have_text([re.compile("lint")])
    page.get_by_role("searchbox", name="User").fill("nobody")
    page.keyboard.press("Enter")
    expect(card(page, "Newest first")).to_contain_text("No job matches")
    for _ in range(3):
        page.go_back()
    expect(search).to_have_value("")
    page.get_by_role("link", name="huge").click()
    expect(card(page, "Why it waits")).to_contain_text(re.compile("64 cpus.*node-1", re.S))


def test_usage_is_shown_by_user_agent_and_day(page, cluster):
    cluster.finish("sleep 0.2", "--count", "4")
    page.get_by_role("link", name="Usage").click()
    expect(rows(page, "By user")).to_have_text([re.compile(r"^admin[\d.]+ s100%")])
    page.get_by_role("link", name="by agent").click()
    expect(rows(page, "By agent")).to_contain_text("node-1")
    page.get_by_role("link", name="by day").click()
    expect(rows(page, "By day").first).to_contain_text(re.compile(r"\d{4}-\d\d-\d\d"))
