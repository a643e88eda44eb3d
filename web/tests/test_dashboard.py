import re

from playwright.sync_api import expect


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def rows(page, name):
    return card(page, name).locator("tbody tr")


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
    assert "node-1" not in visitor.content()


def test_anothers_job_is_shown_without_its_output_until_the_token_is_revoked(visitor, cluster):
    job = cluster.finish("echo out{index}; false")
    token = re.search(r'token = "(.*)"', cluster.kaon("token", "create", "ada", "--role", "user"))[1]
    visitor.get_by_label("Token").fill(token)
    visitor.keyboard.press("Enter")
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
    card(page, "Failures").get_by_role("link", name="7").click()
    expect(card(page, "stdout").locator("pre")).to_have_text("out7")
    expect(card(page, "stderr").locator("pre")).to_have_text("oops")


def test_a_task_shows_its_output_while_it_runs_and_all_of_it_afterwards(page, cluster, tmp_path):
    job = cluster.submit(f"echo early; until [ -e {tmp_path}/go ]; do sleep 0.01; done; seq 2000")
    page.goto(f"{cluster.url}/#/jobs/{job}/tasks/0")
    expect(card(page, "stdout").locator("pre")).to_have_text("early")
    (tmp_path / "go").touch()
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    expect(card(page, "stdout").locator("pre")).to_have_text(re.compile(r"^early\s1\s.*\s2000\s*$", re.S))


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
    expect(page.locator(".heading .badge")).to_have_text("canceled")
    (tmp_path / "go").touch()
    press(page, page.get_by_role("button", name="Retry", exact=True))
    press(page, page.get_by_role("button", name="Retry job"))
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    assert cluster.state(job) == "succeeded"


def test_names_inputs_and_output_stay_text(page, cluster, tmp_path):
    markup = "<b id=made>&amp;</b>"
    (tmp_path / "lines").write_text(markup)
    script = f"echo {{}}; echo '{markup}' >&2; false"
    job = cluster.finish(script, "--name", markup, "--lines", tmp_path / "lines")
    for route, count in [("jobs", 2), (f"jobs/{job}", 6), (f"jobs/{job}/tasks/0", 3)]:
        page.goto(f"{cluster.url}/#/{route}")
        expect(page.locator("main").get_by_text(markup)).to_have_count(count)
        expect(page.locator("#made")).to_have_count(0)


def test_a_job_of_a_million_tasks_makes_a_small_page(page, cluster):
    job = cluster.finish("false", "--count", "1000000", "--max-failures", "1")
    page.goto(f"{cluster.url}/#/jobs/{job}")
    expect(card(page, "1,000,000 of 1,000,000 tasks")).to_be_visible()
    expect(card(page, "Failures")).to_contain_text(re.compile(r"999,\d{3} max failures"), timeout=90_000)
    assert page.locator("main *").count() < 2000


def test_a_service_lists_its_instances(page, cluster):
    cluster.kaon("service", "start", "web", "--instances", "2", "--", "sleep", "600")
    page.get_by_role("link", name="Services").click()
    page.get_by_role("link", name="web").click()
    expect(rows(page, "Instances")).to_have_text([re.compile("running.*node-1")] * 2)


def test_the_theme_follows_the_system_until_one_is_chosen(page):
    body, light, dark = page.locator("body"), "rgb(245, 246, 250)", "rgb(12, 14, 20)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(body).to_have_css("background-color", light)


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
