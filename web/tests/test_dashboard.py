import json
import re
import ssl
from urllib.parse import quote

import pytest
from pages import card, confirm, figure, rows, sign_in, state, wait_for_redraw
from playwright.sync_api import expect


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(60):
        if target.evaluate("it => it === document.activeElement"):
            return expect(target).to_have_css("outline-style", "solid")
        page.keyboard.press("Tab")
    raise AssertionError(f"Tab never reaches {target}")


def press(page, target):
    tab_to(page, target)
    page.keyboard.press("Enter")


def test_no_agents_token_signs_in_and_signing_out_forgets_it(visitor, cluster):
    for token in ["wrong", "sn\N{SNOWMAN}w", cluster.token("agent.toml")]:
        visitor.reload()
        visitor.get_by_label("Token").fill(token)
        visitor.keyboard.press("Enter")
        expect(visitor.get_by_role("alert")).to_contain_text("access.toml")
    visitor.get_by_label("Token").fill(cluster.token())
    visitor.keyboard.press("Enter")
    expect(card(visitor, "Agents")).to_contain_text("node-1")
    visitor.reload()
    expect(card(visitor, "Agents")).to_contain_text("node-1")
    visitor.get_by_role("button", name="Sign out").click()
    expect(visitor.get_by_label("Token")).to_be_focused()
    assert cluster.token() not in visitor.evaluate("JSON.stringify([sessionStorage, localStorage])")
    assert not re.search("node-1|Signed in", visitor.content())


def test_anothers_job_is_shown_without_its_output_until_the_token_is_revoked(visitor, cluster):
    job = cluster.finish("echo out{index}; false")
    sign_in(visitor, cluster.add_user("ada"))
    expect(visitor.locator("#caller")).to_have_text("Signed in as ada user")
    expect(card(visitor, "Newest jobs").get_by_role("columnheader", name="User")).to_be_visible()
    expect(rows(visitor, "Newest jobs")).to_contain_text("admin")
    rows(visitor, "Newest jobs").get_by_role("link").click()
    expect(card(visitor, "Results")).to_contain_text("Only admin or an admin may read")
    expect(visitor.get_by_role("progressbar")).to_have_attribute("aria-valuetext", "1 failed")
    expect(visitor.get_by_role("button", name="Retry", exact=True)).to_have_count(0)
    visitor.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    expect(visitor.get_by_role("heading", name="Not yours")).to_be_visible()
    assert "out0" not in visitor.content()
    cluster.kaon("token", "revoke", "ada")
    expect(visitor.get_by_role("alert")).to_contain_text("no longer takes that token")


def test_the_plots_and_the_cores_follow_the_load(page, cluster):
    expect(card(page, "Latency")).to_contain_text("No task has ended")
    expect(page.get_by_role("img", name="0 of 4 cpus leased")).to_be_visible()
    cluster.submit("sleep 0.05", "--count", "100000", "-j", "3")
    expect(page.get_by_role("img", name="3 of 4 cpus leased")).to_be_visible()
    expect(page.locator(".figures strong").first).to_have_text(re.compile(r"^[1-9]"))
    expect(card(page, "Latency").locator(".p99 .line")).to_have_attribute("d", re.compile(r"^M\d"))
    expect(rows(page, "Where the time goes").filter(has_text="exited")).to_contain_text(re.compile(r"\d m?s"))


def test_a_job_shows_its_stages_timeline_failures_and_output(page, cluster):
    job = cluster.finish("echo out{index}; [ {index} != 7 ] || { echo oops >&2; exit 3; }", "--count", "30")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuetext", "29 succeeded, 1 failed")
    expect(rows(page, "Stages")).to_have_count(7)
    expect(page.get_by_role("img", name="Stages of 30 tasks over time")).to_be_visible()
    expect(rows(page, "Results")).to_have_count(20)
    card(page, "Results").get_by_role("link", name="Next page").click()
    expect(rows(page, "Results")).to_have_count(10)
    expect(rows(page, "Failures")).to_have_text([re.compile("exited with code 3.*oops")])
    card(page, "Failures").get_by_role("link", name="7", exact=True).click()
    expect(card(page, "stdout").locator("pre")).to_have_text("out7")
    expect(card(page, "stderr").locator("pre")).to_have_text("oops")


def test_the_overview_opens_with_its_history_and_percentiles_within_5_percent(visitor, cluster):
    job = cluster.finish("sleep 1", "--count", "24", "--cpus", "0.1")
    times = sorted(json.loads(line)["run_us"] for line in cluster.kaon("results", job, "--json").splitlines())
    sign_in(visitor, cluster.token())
    exited = rows(visitor, "Where the time goes").filter(has_text="exited").locator(".number")

    def is_right():
        shown = [figure(visitor, "Median run time").inner_text(), *exited.all_inner_texts()]
        seconds = [float(text[:-2]) if text.endswith(" s") else 0 for text in shown]
        return seconds == pytest.approx([times[at] / 1e6 for at in (11, 11, 23)], rel=0.05)

    # The last tasks may have ended since the master's last reading.
    while not is_right():
        wait_for_redraw(visitor)
    visitor.get_by_role("link", name="last 10 minutes").click()
    expect(card(visitor, "Throughput")).to_contain_text("10 min ago")
    visitor.reload()
    expect(card(visitor, "Latency").locator(".p50 .line")).to_have_attribute("d", re.compile(r"^M\d"))
    assert is_right()


@pytest.mark.parametrize("cluster", ["tls"], indirect=True)
def test_it_works_over_tls_with_the_clusters_own_certificate(page, cluster):
    assert page.reload().security_details()["protocol"] == "TLS 1.3"
    served = "".join(ssl.get_server_certificate(("127.0.0.1", cluster.port)).splitlines()[1:-1])
    assert served in re.sub(r"\s|\\n", "", (cluster.folder / "access.toml").read_text())
    job = cluster.submit("seq 100000; sleep 600")
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    expect(card(page, "stdout")).to_contain_text("100000")
    page.get_by_role("link", name=f"job {job}").click()
    expect(page.get_by_role("progressbar")).to_be_visible()
    confirm(page, "Cancel")
    expect(state(page)).to_have_text("canceled")


def test_the_keyboard_alone_cancels_and_retries(page, cluster, tmp_path):
    job = cluster.submit(f"[ -e {tmp_path}/go ] || sleep 600", "--name", "slow")
    press(page, page.get_by_role("link", name="Jobs", exact=True))
    expect(page.get_by_role("heading", name="Jobs", exact=True)).to_be_visible()
    press(page, page.get_by_role("link", name="slow"))
    press(page, page.get_by_role("button", name="Cancel", exact=True))
    page.keyboard.press("Escape")
    # The focus outlasts a redraw.
    clock = card(page, "0 of 1 task").get_by_text("submitted")
    expect(clock).not_to_have_text(clock.inner_text())
    expect(page.get_by_role("button", name="Cancel", exact=True)).to_be_focused()
    assert cluster.state(job) == "running"
    page.keyboard.press("Enter")
    press(page, page.get_by_role("button", name="Cancel job"))
    expect(state(page)).to_have_text("canceled")
    (tmp_path / "go").touch()
    press(page, page.get_by_role("button", name="Retry", exact=True))
    press(page, page.get_by_role("button", name="Retry job"))
    expect(state(page)).to_have_text("succeeded")
    assert cluster.state(job) == "succeeded"


def test_names_inputs_and_output_stay_text(page, cluster, tmp_path):
    markup = "<b id=made>&amp;</b>"
    (tmp_path / "lines").write_text(markup)
    script = f"echo {{}}; echo '{markup}' >&2; false"
    job = cluster.finish(script, "--name", markup, "--lines", tmp_path / "lines")
    cluster.submit(f"sleep 600 # {markup}", "--name", markup)
    views = [("work", 2), (f"jobs/{job}", 6), ("jobs", 4), (f"jobs/{job}/tasks/0", 3), ("agents/node-1", 2)]
    for route, count in [*views, (f"agents/{quote(markup, safe='')}", 1)]:
        page.goto(f"{cluster.url}/#/{route}")
        expect(page.locator("main").get_by_text(markup)).to_have_count(count)
        expect(page.locator("#made")).to_have_count(0)


def test_a_job_of_a_million_tasks_makes_a_small_page(page, cluster):
    job = cluster.finish("false", "--count", "1000000", "--max-failures", "1")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(card(page, "1,000,000 of 1,000,000 tasks")).to_be_visible()
    expect(card(page, "Failures")).to_contain_text(re.compile(r"999,\d{3} max failures"), timeout=90_000)
    assert page.locator("main *").count() < 2000


def test_an_unknown_job_and_a_master_that_is_gone_are_both_said(page, cluster):
    page.goto(f"{cluster.url}/#/jobs/404")
    expect(page.locator("main")).to_contain_text("no job 404")
    cluster.master.terminate()
    expect(page.get_by_role("alert")).to_contain_text("doesn't answer")


def test_a_graph_leads_to_its_steps_and_their_named_inputs(page, cluster, tmp_path):
    first = "[[step]]\nname = 'first'\nparam = {size = [7]}\ncommand = ['true']\n"
    (tmp_path / "job.toml").write_text(
        first + "[[step]]\nname = 'second'\nafter_each = 'first'\ncommand = ['true']"
    )
    job = cluster.kaon("submit", "--file", tmp_path / "job.toml")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(rows(page, "Steps").nth(1)).to_contain_text("each of first")
    page.get_by_role("link", name="second").click()
    expect(rows(page, "Results")).to_contain_text('{"size":"7"}')
    expect(page.get_by_role("link", name=f"a step of job {job}")).to_be_visible()
