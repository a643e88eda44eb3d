//! The master's `/api/v1/`.

use std::io::{Read, Write};
use std::net::TcpStream;

use kaon_runtime::Access;
use kaon_testbed::{Cluster, TestUser, wait_for, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

struct Api {
    address: String,
    token: Option<String>,
}

impl Api {
    fn of(cluster: &Cluster) -> Self {
        Self::for_user(cluster, &cluster.admin())
    }

    fn for_user(cluster: &Cluster, user: &TestUser) -> Self {
        Self { address: cluster.http(), token: Some(user.load_access().token) }
    }

    /// The status, the head and the body. `line` is a method and a path.
    fn exchange(&self, line: &str, body: &str) -> (u16, String, String) {
        let token =
            self.token.as_ref().map(|it| format!("Authorization: Bearer {it}\r\n")).unwrap_or_default();
        let head =
            format!("{line} HTTP/1.1\r\nHost: kaon\r\nConnection: close\r\nContent-Length: {}", body.len());
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.write_all(format!("{head}\r\n{token}\r\n{body}").as_bytes()).unwrap();
        // A body that is refused unread ends the connection with a reset, after the answer.
        let _ = stream.read_to_string(&mut answer);
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), head.into(), body.into())
    }

    #[track_caller]
    fn ask(&self, method: &str, route: &str, body: &str, status: u16) -> Value {
        let answer = self.exchange(&format!("{method} /api/v1/{route}"), body);
        assert_eq!(answer.0, status, "{method} {route}: {}", answer.2);
        serde_json::from_str(&answer.2).unwrap()
    }

    #[track_caller]
    fn get(&self, route: &str) -> Value {
        self.ask("GET", route, "", 200)
    }

    /// The items of every page.
    fn all(&self, route: &str, limit: usize) -> Vec<Value> {
        let (mut all, mut from) = (Vec::new(), String::new());
        loop {
            let page = self
                .get(&format!("{route}{}limit={limit}{from}", if route.contains('?') { '&' } else { '?' }));
            let items = page["items"].as_array().unwrap();
            all.extend(items.iter().cloned());
            let Some(next) = page["next"].as_str() else { return all };
            assert_eq!(items.len(), limit);
            from = format!("&from={next}");
        }
    }

    fn summary(&self, job: &str) -> Value {
        wait_for("the summary", || {
            Some(self.get(&format!("jobs/{job}/summary"))).filter(|it| it["caught_up"] == true)
        })
    }
}

/// The routes that the manual lists, and whether each is only for the owner and admins.
fn routes(cluster: &Cluster, job: &str) -> Vec<(&'static str, String, bool)> {
    let agent = cluster.agents.keys().next().unwrap();
    let rows = include_str!("../../../docs/reference/http-api.md").lines().filter_map(|line| {
        let (method, route) = line.strip_prefix("| `")?.split('`').next()?.split_once(" /api/v1/")?;
        let route = route.replace("JOB", job).replace("INDEX", "0").replace("NAME", "web");
        let route = route.replace("ID", job).replace("AGENT", agent);
        Some((method, route, line.contains("` | owner |")))
    });
    rows.collect()
}

/// Asks each route, with the job running or ended as that needs.
fn ask_every_route(cluster: &Cluster, api: &Api, job: &str) {
    for (method, route, _) in routes(cluster, job) {
        if route.ends_with("retry") {
            about(cluster, &format!("wait {job}")).exits(1);
        }
        api.ask(method, &route, "", 200);
        if route == format!("work/{job}/cancel") {
            about(cluster, &format!("wait {job}")).exits(1);
            about(cluster, &format!("retry {job}")).exits(0);
        }
    }
}

#[test]
fn every_route_needs_a_token_and_no_token_is_logged() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let job = submitted(&cluster, "--shell", &[&sleep.to_string()]);
    about(&cluster, "service start web -- sleep 600").exits(0);
    sleep.wait_for(1);
    let (admin, agent) = (Api::of(&cluster), Access::load(&cluster.agent_access()).unwrap().token);
    assert_eq!(routes(&cluster, &job).len(), 26);
    wait_until("the service", || admin.get("services/web")["running"] == 1);
    for token in [None, Some(String::new()), Some("wrong".into()), Some(agent.clone())] {
        // The API must not reuse the admin's connection to the master for another user.
        admin.get("cluster");
        let stranger = Api { token, ..Api::of(&cluster) };
        for (method, route, _) in routes(&cluster, &job) {
            assert!(stranger.ask(method, &route, "", 401)["error"].as_str().unwrap().contains("access.toml"));
        }
    }
    assert_eq!(status(&cluster, &job)["state"], "running");
    ask_every_route(&cluster, &admin, &job);
    assert!(![agent, admin.token.unwrap()].iter().any(|token| cluster.master.log().contains(token)));
}

#[test]
fn each_role_gets_the_routes_that_the_manual_gives_it() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let (ada, viewer) = (user(&cluster, "ada", ""), cluster.add_user("vic", &["--role", "viewer"]));
    let job = ada.submitted("--count 2", format!("echo {{index}}-th; [ {{index}} = 0 ] || exec {sleep}"));
    ada.about("service start web -- sleep 600").exits(0);
    sleep.wait_for(1);
    let owner = Api::for_user(&cluster, &ada);
    // What the master has cached for the owner must not be shown to another user.
    wait_until("a result", || owner.summary(&job)["read"] == 1);
    wait_until("the service", || owner.get("services/web")["running"] == 1);
    for other in [user(&cluster, "bob", ""), viewer].map(|it| Api::for_user(&cluster, &it)) {
        for (method, route, is_owners) in routes(&cluster, &job) {
            let answer = other.ask(method, &route, "", if is_owners { 403 } else { 200 }).to_string();
            let names_owner = is_owners && route.starts_with("jobs/");
            assert!(
                !answer.contains("0-th") && (!names_owner || answer.contains("is ada's")),
                "{route}: {answer}"
            );
        }
        assert_eq!([&other.get("jobs")["items"][0]["user"], &other.get("services/web")["user"]], ["ada"; 2]);
    }
    assert_eq!(status(&cluster, &job)["state"], "running");
    for api in [owner, Api::for_user(&cluster, &cluster.add_user("ops", &["--role", "admin"]))] {
        ask_every_route(&cluster, &api, &job);
    }
}

#[test]
fn a_change_of_role_holds_from_the_next_request() {
    let cluster = cluster(&[1]);
    let ada = user(&cluster, "ada", "");
    let (job, api) = (ada.submitted("", "true"), Api::for_user(&cluster, &ada));
    for (role, status) in [("user", 200), ("viewer", 403), ("admin", 200), ("agent", 401)] {
        about(&cluster, &format!("token update ada --role {role}")).exits(0);
        // Each of the API's threads keeps a connection.
        (0..16).for_each(|_| _ = api.ask("GET", &format!("jobs/{job}/results"), "", status));
    }
}

#[test]
fn the_page_is_open_to_all_and_may_load_nothing_from_elsewhere() {
    let cluster = cluster(&[]);
    let stranger = Api { token: None, ..Api::of(&cluster) };
    let (status, head, body) = stranger.exchange("GET /", "");
    assert!(status == 200 && body.contains("<title>kaon"), "{body}");
    assert!(head.contains("content-security-policy: default-src 'none'; script-src 'self';"), "{head}");
    let statuses = ["GET /health", "GET /page/main.js", "GET /page/../Cargo.toml", "POST /", "GET /metrics"];
    assert_eq!(statuses.map(|line| stranger.exchange(line, "").0), [200, 200, 404, 405, 401]);
}

#[test]
fn pages_add_up_to_what_the_command_line_prints() {
    let cluster = cluster(&[2, 1, 1]);
    let (api, printed) =
        (Api::of(&cluster), |words: &str| about(&cluster, &format!("{words} --json")).json());
    assert_eq!(api.get("jobs"), json!({"items": [], "next": null}));
    let names = |agents: Vec<Value>| Vec::from_iter(agents.iter().map(|it| it["name"].clone()));
    let agents = names(printed("agents"));
    assert_eq!(names(api.all("agents", 2)), agents);
    let last = agents[2].as_str().unwrap();
    assert_eq!(names(api.all(&format!("agents?search={last}"), 1)), [last]);
    about(&cluster, &format!("drain {last}")).exits(0);
    wait_until("the drain", || names(api.all("agents?up=false", 1)) == [last]);
    assert_eq!((&api.get("cluster")["agents_up"], &api.get("cluster")["cpus"]), (&json!(3), &json!(4.0)));
    for _ in 0..5 {
        // An attached job leaves a gap among the ids.
        on(&cluster, "", &["true"]).finish().exits(0);
        about(&cluster, &format!("wait {}", submitted(&cluster, "", &["true"]))).exits(0);
    }
    // Its results are in several of the master's slices.
    submitted(&cluster, "--name é/1 --count 5000 --max-failures 20 --shell", &["echo {index}; false"]);
    about(&cluster, "wait last").exits(1);
    for limit in [1, 4, 6] {
        assert_eq!(api.all("jobs", limit), Vec::from_iter(printed("jobs").into_iter().rev()));
    }
    assert_eq!(api.get("jobs/%C3%A9%2F1"), status(&cluster, "last"));
    for limit in [512, 999] {
        assert!(api.all("jobs/last/results", limit) == printed("results last"));
    }
    about(&cluster, "service start web --instances 2 -- sleep 600").exits(0);
    wait_until("the service", || api.get("services/web")["state"] == "running");
    assert_eq!(api.all("services", 1), printed("service list"));
    assert_eq!(api.get("services/web"), printed("service status web")[0]);
    let pages = ["", "&from=1"].map(|from| api.get(&format!("services/web?limit=1{from}")));
    assert_eq!([&pages[0]["next"], &pages[1]["next"]], [&json!("1"), &Value::Null]);
    assert_eq!(pages[1]["members"], json!([api.get("services/web/instances/1")]));
}

#[test]
fn a_summary_follows_its_job_through_a_cancel_and_a_retry() {
    let (cluster, scratch) = (cluster(&[4]), Scratch::new());
    let (api, go) = (Api::of(&cluster), scratch.file("go"));
    let script =
        format!("[ -e {go} ] || case {{index}} in 0) echo waits; sleep 600;; 1) echo why >&2; exit 3;; esac");
    let job = submitted(&cluster, "--count 4 --shell", &[&script]);
    wait_until("three results", || api.summary(&job)["read"] == 3);
    let places = |tasks: Vec<Value>| Vec::from_iter(tasks.iter().map(|it| json!([it["index"], it["agent"]])));
    assert_eq!(places(api.all("jobs/last/tasks", 5)), places(about(&cluster, "tasks last --json").json()));
    wait_until("its usage", || api.all("jobs/last/tasks?usage=true", 5)[0]["rss_bytes"].is_u64());
    wait_until("live output", || api.get("jobs/last/tasks/0/logs")["stdout"] == "waits\n");
    api.ask("POST", &format!("work/{job}/cancel?since=2001-01-01T00:00:00Z"), "", 404);
    assert!(api.ask("POST", "jobs/last/retry", "", 409)["error"].as_str().unwrap().contains("has not ended"));
    api.ask("POST", "jobs/last/cancel", "", 200);
    about(&cluster, "wait last").exits(1);
    assert_eq!(api.summary(&job)["reasons"], json!({"canceled": 1, "nonzero_exit": 1}));
    let failed = api.get("jobs/last/tasks/1");
    assert_eq!(
        (&failed["result"]["stderr"], failed["times_us"].as_array().unwrap().len()),
        (&json!("why\n"), 7)
    );
    assert_eq!(api.all("jobs/last/failures", 5), [failed["result"].clone()]);

    scratch.create("go");
    api.ask("POST", "jobs/last/retry", r#"{"timeout":"1h","max_failures":5}"#, 200);
    about(&cluster, "wait last").exits(0);
    let summary = api.summary(&job);
    assert_eq!(
        [&summary["read"], &summary["trace"]["tasks"], &summary["reasons"]],
        [&json!(4), &json!(4), &json!({})]
    );
    assert_eq!(summary["timeline"]["samples"].as_array().unwrap().len(), 4);
}

#[test]
fn every_failure_and_every_task_of_a_large_job_is_found() {
    let cluster = cluster(&[4]);
    let api = Api::of(&cluster);
    // With this much output, the results are in several slices, and few failures are kept in memory.
    submitted(&cluster, "--count 300 --shell", &["printf '%16000s\\n' {index}; [ $(({index} % 4)) = 0 ]"]);
    about(&cluster, "wait last").exits(1);
    let last_line = |result: &Value| result["stdout"].as_str().unwrap().trim().parse::<u64>().unwrap();
    let find = |index: u64| last_line(&api.get(&format!("jobs/last/tasks/{index}"))["result"]);
    assert_eq!(find(296), 296);
    api.summary("last");
    let failures = Vec::from_iter(api.all("jobs/last/failures", 47).iter().map(last_line));
    let printed = about(&cluster, "results last --failed --json").json();
    assert_eq!(failures, Vec::from_iter(printed.iter().map(last_line)));
    assert_eq!(failures.len(), 225);
    for index in (0..300).step_by(23) {
        assert_eq!(find(index), index);
    }
}

#[test]
fn long_output_is_cut_and_says_so() {
    let cluster = cluster(&[1]);
    submitted(&cluster, "--shell", &["seq 100000; printf '\\377' >&2"]);
    about(&cluster, "wait last").exits(0);
    let logs = Api::of(&cluster).get("jobs/last/tasks/0/logs");
    assert!(
        logs["stdout"].as_str().is_some_and(|text| text.starts_with("1\n2\n") && text.len() == 256 << 10)
    );
    assert_eq!([&logs["stdout_truncated"], &logs["stderr_truncated"]], [true, false]);
    assert_eq!(logs["stderr_base64"], "/w==");
    let result = &Api::of(&cluster).get("jobs/last/tasks/0")["result"];
    assert!(result["stdout"].as_str().unwrap().len() <= 1024 && result["stdout_truncated"] == true);
    assert!(result["stdout"].as_str().unwrap().ends_with("\n100000\n"));
    let whole = String::from_iter((1..=100_000).map(|number| format!("{number}\n")));
    for bytes in [1, 5000, 256 << 10] {
        let tail = Api::of(&cluster).get(&format!("jobs/last/tasks/0/logs?tail_bytes={bytes}"));
        assert!(tail["stdout"] == whole[whole.len() - bytes..], "{bytes}");
        assert_eq!([&tail["stdout_truncated"], &tail["stderr_truncated"]], [true, false]);
        assert_eq!([&tail["stderr_base64"], &tail["lacks"]], [&json!("/w=="), &Value::Null]);
    }
}

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let cluster = cluster(&[1]);
    let api = Api::of(&cluster);
    about(&cluster, &format!("wait {}", submitted(&cluster, "", &["false"]))).exits(1);
    for (method, route, body, status, words) in [
        ("GET", "nothing", "", 404, "no such route"),
        ("GET", "jobs/99", "", 404, "99"),
        ("GET", "jobs/", "", 400, "name"),
        ("GET", "jobs?limit=0", "", 400, "1 to 1000"),
        ("GET", "jobs?from=-1", "", 400, "`next`"),
        ("GET", "jobs/last/results?from=1-2", "", 400, "`next`"),
        ("GET", "jobs/last/tasks/5", "", 404, "no task 5"),
        ("GET", "jobs/last/tasks/5/logs", "", 404, "no task 5"),
        ("GET", "jobs/last/tasks/%ff", "", 400, "no index"),
        ("GET", "jobs/last/tasks/0/logs?tail_bytes=262145", "", 400, "1 to 262144"),
        ("GET", "jobs?state=asleep", "", 400, "`state`"),
        ("GET", "jobs?since=soon", "", 400, "`since`"),
        ("GET", "history?stage=none", "", 400, "exited"),
        ("GET", "history?seconds=601", "", 400, "1 to 600"),
        ("GET", "agents/none", "", 404, "no agent is named none"),
        ("GET", "work?kind=none", "", 400, "pool"),
        ("GET", "work/x", "", 400, "no id"),
        ("GET", "work/99", "", 404, "99"),
        ("POST", "work/99/cancel", "", 404, "99"),
        ("GET", "usage?by=none", "", 400, "`by`"),
        ("GET", "services/none", "", 404, "none"),
        ("GET", "jobs/last/retry", "", 405, "POST"),
        ("DELETE", "jobs/last", "", 405, "GET"),
        ("POST", "jobs/last/retry", "{", 400, "no body"),
        ("POST", "jobs/last/retry", r#"{"cpus":1}"#, 400, "cpus"),
        ("POST", "jobs/last/retry", r#"{"timeout":"soon"}"#, 400, "`timeout`"),
    ] {
        let error = api.ask(method, route, body, status)["error"].to_string();
        assert!(error.contains(words), "{route}: {error}");
    }
    let most = u64::MAX;
    let lists =
        ["work", "usage", "jobs/last/failures", "jobs/last/tasks"].map(|list| format!("{list}?from={most}"));
    for route in lists.into_iter().chain([format!("jobs/last/results?from={most}-{most}-65535")]) {
        assert_eq!(api.get(&route)["items"], json!([]));
    }
    assert_eq!(api.all("jobs", 5), api.get(&format!("jobs?from={most}"))["items"].as_array().unwrap()[..]);
    assert_eq!(api.exchange("POST /api/v1/jobs/last/retry", &" ".repeat(17_000)).0, 413);
}
