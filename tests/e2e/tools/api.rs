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
            let page = self.get(&format!("{route}?limit={limit}{from}"));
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
fn routes(job: &str) -> Vec<(&'static str, String, bool)> {
    let rows = include_str!("../../../docs/reference/http-api.md").lines().filter_map(|line| {
        let (method, route) = line.strip_prefix("| `")?.split('`').next()?.split_once(" /api/v1/")?;
        let route = route.replace("JOB", job).replace("INDEX", "0").replace("NAME", "web");
        Some((method, route, line.contains("` | owner |")))
    });
    rows.collect()
}

#[test]
fn every_route_needs_a_token_and_no_token_is_logged() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let job = submitted(&cluster, "--shell", &[&sleep.to_string()]);
    about(&cluster, "service start web -- sleep 600").exits(0);
    sleep.wait_for(1);
    let (admin, agent) = (Api::of(&cluster), Access::load(&cluster.agent_access()).unwrap().token);
    assert_eq!(routes(&job).len(), 15);
    for token in [None, Some(String::new()), Some("wrong".into()), Some(agent.clone())] {
        // The API must not reuse the admin's connection to the master for another user.
        admin.get("cluster");
        let stranger = Api { token, ..Api::of(&cluster) };
        for (method, route, _) in routes(&job) {
            assert!(stranger.ask(method, &route, "", 401)["error"].as_str().unwrap().contains("access.toml"));
        }
    }
    assert_eq!(status(&cluster, &job)["state"], "running");
    for (method, route, _) in routes(&job) {
        admin.ask(method, &route, "", 200);
        if route.ends_with("cancel") {
            about(&cluster, "wait last").exits(1);
        }
    }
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
    for other in [user(&cluster, "bob", ""), viewer].map(|it| Api::for_user(&cluster, &it)) {
        for (method, route, is_owners) in routes(&job) {
            let answer = other.ask(method, &route, "", if is_owners { 403 } else { 200 }).to_string();
            assert!(
                !answer.contains("0-th") && (!is_owners || answer.contains("is ada's")),
                "{route}: {answer}"
            );
        }
        assert_eq!([&other.get("jobs")["items"][0]["user"], &other.get("services/web")["user"]], ["ada"; 2]);
    }
    assert_eq!(status(&cluster, &job)["state"], "running");
    for api in [owner, Api::for_user(&cluster, &cluster.add_user("ops", &["--role", "admin"]))] {
        for (method, route, _) in routes(&job) {
            api.ask(method, &route, "", 200);
            if route.ends_with("cancel") {
                ada.about("wait last").exits(1);
            }
        }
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
    assert_eq!(api.all("agents", 2), printed("agents"));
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
}

#[test]
fn a_summary_follows_its_job_through_a_cancel_and_a_retry() {
    let (cluster, scratch) = (cluster(&[4]), Scratch::new());
    let (api, go) = (Api::of(&cluster), scratch.file("go"));
    let script =
        format!("[ -e {go} ] || case {{index}} in 0) echo waits; sleep 600;; 1) echo why >&2; exit 3;; esac");
    let job = submitted(&cluster, "--count 4 --shell", &[&script]);
    wait_until("three results", || api.summary(&job)["read"] == 3);
    assert_eq!(api.all("jobs/last/tasks", 5), about(&cluster, "tasks last --json").json());
    wait_until("live output", || api.get("jobs/last/tasks/0/logs")["stdout"] == "waits\n");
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
    for route in [format!("agents?from={most}"), format!("jobs/last/results?from={most}-{most}-65535")] {
        assert_eq!(api.get(&route)["items"], json!([]));
    }
    assert_eq!(api.all("jobs", 5), api.get(&format!("jobs?from={most}"))["items"].as_array().unwrap()[..]);
    assert_eq!(api.exchange("POST /api/v1/jobs/last/retry", &" ".repeat(17_000)).0, 413);
}
