//! Tasks run as their user's Unix account.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::Command;

use kaon_client::{Client, Options};
use kaon_testbed::{Cluster, wait_until};

use crate::cluster::calls;
use crate::harness::*;

/// A cluster that root runs, with the users ada as `nobody` and bob as `daemon`, and a directory that both may write.
struct Team {
    cluster: Cluster,
    dir: Scratch,
}

impl Team {
    fn new() -> Option<Self> {
        Self::start(|flags| {
            let mut cluster = (!lacks_root()).then(|| cluster(&[]))?;
            cluster.add_agent("a", &Vec::from_iter(flags.split(' ')));
            Some(cluster)
        })
    }

    fn with_image() -> Option<Self> {
        Self::start(|flags| with_busybox(flags, |image| image))
    }

    fn start(cluster: impl FnOnce(&str) -> Option<Cluster>) -> Option<Self> {
        let dir = Scratch::new();
        chmod(&dir.path(""), 0o1777);
        let team = Self { cluster: cluster(&format!("--cpus 2 --scratch-dir {}", dir.file("")))?, dir };
        team.add("ada", "--role user --unix-user nobody");
        team.add("bob", "--role user --unix-user daemon");
        Some(team)
    }

    fn add(&self, user: &str, flags: &str) {
        let access = about(&self.cluster, &format!("token create {user} {flags}")).exits(0).stdout;
        fs::write(self.dir.path(user), access).unwrap();
    }

    fn by(&self, user: &str, mut command: Command) -> Command {
        command.env("KAON_ACCESS", self.dir.path(user)).current_dir(self.dir.path(""));
        command
    }

    fn sh(&self, user: &str, flags: &str, script: &str) -> Ran {
        self.by(user, on(&self.cluster, &format!("--shell {flags}"), &[script])).finish()
    }

    /// A folder that only root may enter, with a file that anyone may read.
    fn vault(&self) -> String {
        sh(&format!(
            "cd {}; mkdir -m 700 vault; mkdir vault/in; echo secret > vault/in/file",
            self.dir.file("")
        ));
        self.dir.file("vault")
    }
}

fn chmod(path: &Path, mode: u32) {
    fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
}

fn id(account: &str) -> String {
    sh(&format!("id -u {account}; id -G {account}")).stdout
}

const ID: &str = "id -u; id -G";

#[test]
fn every_kind_of_task_runs_as_its_users_account() {
    let Some(team) = Team::new() else { return };
    for flags in ["", "--direct", "--mem 64MiB", "--revocable"] {
        for (user, account) in [("ada", "nobody"), ("bob", "daemon")] {
            assert_eq!(team.sh(user, flags, ID).exits(0).stdout, id(account), "{flags}");
        }
        assert_eq!(on(&team.cluster, flags, &["id", "-u"]).finish().exits(0).stdout, "0\n");
    }
    team.by("ada", submit(&team.cluster, "--shell", &[ID])).finish().exits(0);
    team.by("ada", team.cluster.kaon(&["wait", "last"])).finish().exits(0);
    assert_eq!(team.by("ada", team.cluster.kaon(&["logs", "last"])).finish().stdout, id("nobody"));
    let home = sh("echo ~daemon").stdout;
    let named = team.sh("bob", "--env LOGNAME=own", "echo $USER $LOGNAME $HOME > /dev/stdout");
    assert_eq!(named.exits(0).stdout, format!("daemon own {home}"));
}

#[test]
fn executors_instances_and_their_checks_do_too() {
    let Some(team) = Team::new() else { return };
    let mut job = calls::job();
    fs::copy(job.command.pop().unwrap(), team.dir.path("executor")).unwrap();
    job.command.push(team.dir.path("executor").into());
    job.cwd = Some("/".into());
    for (user, account) in [("ada", "nobody"), ("bob", "daemon")] {
        let mut options = Options::default();
        options.access = Some(team.dir.path(user));
        let pool = Client::connect(&options).unwrap().into_pool(&job).unwrap();
        assert_eq!(calls::text(pool.call(format!("sh {ID}"))), id(account));
    }
    let [instance, check] = ["instance", "check"].map(|name| format!("touch {}", team.dir.file(name)));
    let start = [
        "service",
        "start",
        "web",
        "--health-command",
        &check,
        "--shell",
        "--",
        &format!("{instance}; sleep 600"),
    ];
    team.by("bob", team.cluster.kaon(&start)).finish().exits(0);
    for name in ["instance", "check"] {
        team.dir.wait_for(name);
        assert_eq!(format!("{}\n", team.dir.path(name).metadata().unwrap().uid()), sh("id -u daemon").stdout);
    }
}

#[test]
fn a_user_with_no_account_here_is_refused_and_an_admin_is_root() {
    let Some(team) = Team::new() else { return };
    for (user, flags, why) in [
        ("eve", "", "eve's token names no Unix account"),
        ("fay", " --unix-user kaon-absent", "this host has no Unix account kaon-absent"),
        ("gus", " --unix-user root", "only an admin's tasks may be"),
    ] {
        team.add(user, &format!("--role user{flags}"));
        assert_eq!(team.sh(user, "", "echo ran").exits(126).says(why).stdout, "");
    }
    team.add("boss", "--role admin");
    team.add("modest", "--role admin --unix-user nobody");
    assert_eq!(
        ["boss", "modest"].map(|user| team.sh(user, "", ID).exits(0).stdout),
        [id("root"), id("nobody")]
    );
}

#[test]
fn a_task_has_none_of_the_agents_files_descriptors_or_privileges() {
    let Some(team) = Team::new() else { return };
    let (access, state) = (team.cluster.agent_access(), team.cluster.state_dir());
    chmod(&access, 0o644);
    let agent = team.cluster.agents["a"].child.id();
    let closed = format!(
        "{} {}/agent-a.toml /proc/$PPID/mem /proc/$PPID/fd /proc/{agent}/environ",
        access.display(),
        state.display()
    );
    let script = format!(
        "for it in {closed}; do test -r $it && echo $it; done; ls /proc/self/fd; grep -E '^(CapPrm|NoNewPrivs)' /proc/self/status"
    );
    for flags in ["", "--mem 64MiB"] {
        let seen = team.sh("ada", flags, &script).exits(0).stdout;
        assert_eq!(seen, "0\n1\n2\n3\nCapPrm:\t0000000000000000\nNoNewPrivs:\t1\n");
    }
    chmod(&state, 0o777);
    team.sh("bob", "", "true").exits(126).says("is open to daemon");
}

#[test]
fn the_paths_that_a_task_names_are_opened_as_its_account() {
    let Some(team) = Team::new() else { return };
    let vault = team.vault();
    for flags in [
        format!("--cwd {vault}/in"),
        format!("--stdout {vault}/in/file"),
        format!("--stderr {vault}/new/file"),
    ] {
        team.sh("ada", &flags, "true").exits(126).says("Permission denied");
    }
    team.sh("ada", "--stdout made/out", "id -u").exits(0);
    for name in ["made", "made/out"] {
        assert_eq!(team.dir.lines("made/out"), [team.dir.path(name).metadata().unwrap().uid().to_string()]);
    }
    assert!(team.dir.lines("vault/in/file") == ["secret"] && !team.dir.path("vault/new").exists());
}

#[test]
fn a_container_runs_as_the_account_even_after_another_users() {
    let Some(team) = Team::with_image() else { return };
    let flags = format!("--image {APP}");
    for _ in 0..2 {
        assert_eq!(on(&team.cluster, &flags, &["id", "-u"]).finish().exits(0).stdout, "0\n");
        for (user, account) in [("ada", "nobody"), ("bob", "daemon")] {
            assert_eq!(team.sh(user, &flags, ID).exits(0).stdout, id(account));
        }
    }
    let (volume, check) = (format!("{}:/shared", team.dir.file("")), "id -u > /shared/check");
    let start = start_in_container(&team.cluster, check, &format!("--volume {volume} -- sleep 600"));
    team.by("ada", start).finish().exits(0);
    let nobody = sh("id -u nobody").stdout;
    wait_until("the check", || team.dir.lines("check") == [nobody.trim()]);
}

#[test]
fn a_volume_gives_an_account_no_more_than_it_has() {
    let Some(team) = Team::with_image() else { return };
    let (vault, dir) = (team.vault(), team.dir.file(""));
    let with = |flags: String, script| team.sh("ada", &format!("--image {APP} {flags}"), script);
    with(format!("--volume {vault}/in:/in"), "true").exits(126).says("account must be able to reach it");
    with(format!("--volume /proc/self/root{dir}:/in"), "true").exits(126).says("can't mount the volume");
    with(format!("--volume {dir}:/all"), "cat /all/vault/in/file").exits(1).says("Permission denied");
    with(format!("--volume {dir}:/all --volume {dir}:/all/vault/new"), "true")
        .exits(126)
        .says("exist if it is in a volume");
    assert!(!team.dir.path("vault/new").exists());
    with(
        format!("--volume {dir}:/a/b --volume {dir}/bob:/file:ro --stdout {dir}/out"),
        "test -s /file && touch /a/b/mine && id -u",
    )
    .exits(0);
    assert_eq!(team.dir.lines("out"), [team.dir.path("mine").metadata().unwrap().uid().to_string()]);
}

#[test]
fn sent_files_are_their_senders_alone() {
    let Some(team) = Team::with_image() else { return };
    fs::write(team.dir.path("notes"), "private\n").unwrap();
    let ran = team
        .sh("ada", "--send notes", "echo more >> notes && touch new && cat $PWD/notes > /dev/null && pwd")
        .exits(0);
    team.sh("bob", "", &format!("cat {}/notes", ran.stdout.trim())).exits(1).says("Permission denied");
    let contained = team.sh("bob", &format!("--send notes --image {APP}"), "touch new && cat notes");
    assert_eq!(contained.exits(0).stdout, "private\n");
    // Each user's bundle has its own digest, so neither can name the other's.
    assert_eq!(fs::read_dir(team.cluster.state_dir().join("parcels/blobs")).unwrap().count(), 2);
}

#[test]
fn output_follows_no_link_that_a_container_has_made() {
    let Some(team) = Team::with_image() else { return };
    fs::write(team.dir.path("notes"), "").unwrap();
    fs::write(team.dir.path("host"), "mine\n").unwrap();
    chmod(&team.dir.path("host"), 0o666);
    // The first task puts a symlink at the path of the second task's output.
    for (link, state) in [
        (format!("mkdir 1 && ln -s {} 1/host", team.dir.file("host")), "succeeded"),
        (format!("ln -s {} 1", team.dir.file("")), "failed"),
    ] {
        let flags = format!("--send notes --image {APP} --count 2 -j 1 --stdout {{index}}/host --json");
        let ran = team.sh("ada", &flags, &format!("echo theirs; [ {{index}} = 1 ] || ( {link} )"));
        assert_eq!(ran.column("state")[1], state);
        assert_eq!(team.dir.lines("host"), ["mine"]);
    }
}

#[test]
fn root_makes_no_folder_where_an_account_could_swap_it() {
    if lacks_root() {
        return;
    }
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    chmod(&scratch.path(""), 0o777);
    scratch.create("notes");
    cluster.add_agent("a", &["--scratch-dir", &scratch.file("")]);
    let ran = on(&cluster, &format!("--send {}", scratch.file("notes")), &["true"]).finish();
    ran.exits(126).says("others than root can rename what is in");
}

#[test]
fn a_program_behind_a_closed_folder_is_forbidden_and_not_missing() {
    let Some(team) = Team::new() else { return };
    let program = format!("{}/in/file", team.vault());
    team.by("ada", on(&team.cluster, "", &[&program])).finish().exits(126).says("permission denied");
}
