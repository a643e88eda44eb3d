//! Whose history is compacted, and what keeps etcd from filling up where none is.

use std::fs;
use std::process::Command;

use kaon_testbed::wait_until;

use super::*;

const QUOTA: [&str; 2] = ["--quota-backend-bytes", "33554432"];

#[track_caller]
fn ctl(etcd: &Etcd, words: &str) -> String {
    let output = etcd.ctl(&Vec::from_iter(words.split(' ')));
    assert!(output.status.success(), "{words}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn compact(etcd: &Etcd, login: &str) {
    let answer: serde_json::Value =
        serde_json::from_str(&ctl(etcd, &format!("{login}get none -w json"))).unwrap();
    ctl(etcd, &format!("{login}compact {} --physical", answer["header"]["revision"]));
}

/// A job that writes that many megabytes into etcd.
fn loud_job(cluster: &Cluster, megabytes: u32) -> String {
    submitted(cluster, &format!("--count {megabytes} --shell"), &["head -c 1000000 /dev/zero"])
}

fn has_first_revisions(etcd: &Etcd) -> bool {
    etcd.ctl(&["get", "none", "--rev", "2"]).status.success()
}

#[test]
fn another_programs_history_is_kept_even_of_keys_that_it_has_deleted() {
    for (key, is_deleted) in [("/a", false), ("/a", true), ("/kaon/other", true), ("/z", true)] {
        let Some(etcd) = etcd(1, &QUOTA) else { return };
        ctl(&etcd, &format!("put {key} first"));
        ctl(&etcd, &if is_deleted { format!("del {key}") } else { format!("put {key} second") });
        let cluster = elected(&etcd, 0, "--etcd-quota 32MiB");
        loud_job(&cluster, 3);
        cluster.master.wait_for_log("etcd has other keys than this cluster's");
        assert_eq!(ctl(&etcd, &format!("get {key} --rev 2 --print-value-only")), "first\n");
    }
}

#[test]
fn an_operator_can_have_a_shared_etcd_compacted_or_an_own_one_left_alone() {
    let Some(etcd) = etcd(1, &QUOTA) else { return };
    let cluster = elected(&etcd, 0, "--etcd-quota 32MiB --etcd-compact never");
    loud_job(&cluster, 3);
    cluster.master.wait_for_log("--etcd-compact is never");
    assert!(has_first_revisions(&etcd));
    let other = elected(&etcd, 0, "--etcd-quota 32MiB --etcd-compact always --etcd-prefix /other");
    loud_job(&other, 3);
    wait_until("a compaction", || !has_first_revisions(&etcd));
}

/// nginx in front of etcd, which refuses `Compact` and `Status` as newer versions do for any user but root.
fn strict_front(etcd: &Etcd, scratch: &Scratch, has_metrics: bool) -> (Process, String) {
    let (address, member, dir) = (format!("{}:23700", Etcd::new_host()), etcd.urls(), scratch.file(""));
    let member = member.trim_start_matches("http://");
    let (certificate, key) = (scratch.file("front.pem"), scratch.file("front.key"));
    let made = rcgen::generate_simple_self_signed([address.split(':').next().unwrap().to_owned()]).unwrap();
    fs::write(&certificate, made.cert.pem()).unwrap();
    fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let metrics = if has_metrics { format!("proxy_pass http://{member}") } else { "return 404".into() };
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path {dir};"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid {dir}/pid; events {{}} http {{ {folders} access_log off; server {{
            listen {address} ssl http2; ssl_certificate {certificate}; ssl_certificate_key {key};
            client_max_body_size 0; keepalive_requests 1000000;
            location / {{ grpc_pass grpc://{member}; }}
            location = /metrics {{ {metrics}; }}
            location ~ (Compact|Status)$ {{
                add_header content-type application/grpc;
                add_header grpc-status 7;
                add_header grpc-message 'etcdserver: permission denied';
                return 204;
            }}
        }} }}"
    );
    fs::write(scratch.path("nginx.conf"), config).unwrap();
    let nginx =
        Process::spawn(Command::new("nginx").args(["-e", "stderr", "-c", &scratch.file("nginx.conf")]));
    (nginx, format!("--etcd https://{address} --etcd-cacert {certificate}"))
}

#[test]
fn a_user_of_the_prefix_who_may_neither_compact_nor_ask_for_the_size_never_fills_etcd() {
    for has_metrics in [true, false] {
        let Some(etcd) = etcd(1, &QUOTA).filter(|_| !lacks_program("nginx")) else { return };
        let scratch = Scratch::new();
        let login = add_prefix_user(&etcd, &scratch);
        let (_nginx, front) = strict_front(&etcd, &scratch, has_metrics);
        let cluster = elected_with(0, &format!("{front} {login} --etcd-quota 32MiB"));
        let job = loud_job(&cluster, 34);
        cluster.master.wait_for_log("90% of its quota");
        submit(&cluster, "", &["true"]).finish().exits(125).says("--auto-compaction-retention");
        compact(&etcd, "--user root:root ");
        wait_until("the job's end", || about(&cluster, &format!("wait {job}")).code == Some(0));
        assert_eq!(ctl(&etcd, "--user root:root alarm list"), "");
    }
}
