//! What a container sees, what it may do, and what it leaves behind.

use std::fs;
use std::io::Read;
use std::net::TcpStream;

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::skip;
use kaon_testbed::{children_of, wait_for, wait_until};
use rustix::process::Signal;

use crate::harness::*;

#[track_caller]
#[test]
fn a_container_has_its_own_namespaces_but_the_network_and_a_minimal_dev() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    for (kind, is_shared) in [("mnt", false), ("pid", false), ("ipc", false), ("uts", false), ("net", true)] {
        let (path, ours) =
            (format!("/proc/self/ns/{kind}"), |path| fs::read_link(path).unwrap().display().to_string());
        assert_eq!(
            in_container(&cluster, "", &format!("readlink {path}")).exits(0).stdout.trim() == ours(&path),
            is_shared,
            "{kind}"
        );
    }
    let dev =
        in_container(&cluster, "", "echo $(ls /dev) > /dev/stdout; echo x > /dev/null; echo x > /dev/shm/x")
            .exits(0);
    assert_eq!(dev.stdout, "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n");
    assert_eq!(in_container(&cluster, "", "echo /proc/[0-9]*").stdout, "/proc/1 /proc/2\n");
    assert_eq!(
        in_container(&cluster, "", "cat /etc/hosts").stdout,
        fs::read_to_string("/etc/hosts").unwrap()
    );
}

#[test]
fn root_in_a_container_cant_reach_the_host() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let status =
        in_container(&cluster, "", "grep -E 'CapEff|CapBnd|NoNewPrivs' /proc/self/status").exits(0).stdout;
    assert_eq!(status, "CapEff:\t00000000a00405fb\nCapBnd:\t00000000a00405fb\nNoNewPrivs:\t1\n");
    for script in [
        "mount -t tmpfs none /etc",
        "mknod /disk b 8 0",
        "touch /dev/new",
        "chmod 666 /dev/stdin",
        "hostname other",
        "cat /proc/sys/kernel/panic > /proc/sys/kernel/panic",
        "cat /proc/1/environ",
        "ls /proc/1/root/",
        "cat /proc/1/exe",
    ] {
        assert_eq!(in_container(&cluster, "--json", script).column("reason"), ["nonzero_exit"], "{script}");
    }
    assert_eq!(
        in_container(&cluster, "", "cd /../..; ls; ls /proc/$$/fd; true").stdout,
        in_container(&cluster, "", "ls /; printf '0\\n1\\n2\\n'").stdout
    );
}

#[test]
fn writes_stay_in_their_container_and_its_mounts_out_of_the_hosts_table() {
    let Some(cluster) = with_busybox("--cpus 1", |image| image.layer(Layer::new().file("file", "first\n")))
    else {
        return;
    };
    let ran =
        in_container(&cluster, "--count 2", "cat /file; echo changed > /file; rm /bin/ls; ! test -e /bin/ls")
            .exits(0);
    assert_eq!(ran.stdout, "first\nfirst\n");
    let (sleep, scratch) = (Sleep::new(), Scratch::new());
    let flags = format!("--image {APP} --volume {}:/data --shell", scratch.file(""));
    let running = on(&cluster, &flags, &[&format!("setsid {sleep} & exec {sleep}")]).start();
    sleep.wait_for(2);
    for pid in ["self".to_owned(), cluster.agents["a"].child.id().to_string()] {
        let table = fs::read_to_string(format!("/proc/{pid}/mountinfo")).unwrap();
        assert!(
            ![scratch.file(""), cluster.state_dir().display().to_string(), "/own/upper".into()]
                .iter()
                .any(|it| table.contains(it.trim_end_matches('/')))
        );
    }
    running.process.signal(Signal::INT);
    running.finish().exits(130);
    assert_eq!(sleep.running(), 0);
}

#[test]
fn volumes_may_be_files_nested_or_read_only_and_a_link_leads_none_out() {
    let scratch = Scratch::new();
    let link = Layer::new().symlink("link", &scratch.file("outside"));
    let Some(cluster) = with_busybox("", |image| image.layer(link)) else { return };
    sh(&format!("cd {}; mkdir out in outside; echo one > file; echo two > in/file", scratch.file("")));
    let [out, inner, file] = ["out", "in", "file"].map(|name| scratch.file(name));
    let flags = format!("--volume {inner}:/a/b/in:ro --volume {out}:/a/b --volume {file}:/etc/file:ro");
    in_container(
        &cluster,
        &flags,
        "cat /etc/file /a/b/in/file > /a/b/both; ! touch /a/b/in/new && ! touch /etc/file",
    )
    .exits(0);
    assert_eq!(scratch.lines("out/both"), ["one", "two"]);
    in_container(&cluster, &format!("--volume {out}:/link/made"), "true");
    assert_eq!(fs::read_dir(scratch.path("outside")).unwrap().count(), 0);
    in_container(&cluster, "--volume /nonexistent:/data", "true").exits(126).says("/nonexistent:/data");
}

#[test]
fn the_images_user_environment_and_directory_hold() {
    let accounts = Layer::new()
        .file("etc/passwd", "app:x:1234:50::/home/app:/bin/sh\n")
        .file("etc/group", "staff:x:50:\nextra:x:51:app\n")
        .file("owned", "")
        .owner(1234, 50);
    let Some(cluster) =
        with_busybox("", |it| it.layer(accounts).user("app").env(&["A=image", "B=image"]).directory("/srv"))
    else {
        return;
    };
    let script = "echo $(id -u) $(id -G) $A $B $HOME $(pwd) > /dev/stdout; touch /owned && ! touch /other && grep CapEff /proc/self/status";
    let ran = in_container(&cluster, "--env B=flag", script).exits(0);
    assert_eq!(ran.stdout, "1234 50 51 image flag /home/app /srv\nCapEff:\t0000000000000000\n");
}

#[test]
fn a_containers_status_signal_and_timeout_are_its_commands() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    in_container(&cluster, "", "exit 7").exits(7);
    in_container(&cluster, "", "kill -USR1 $$").exits(138);
    let ran =
        in_container(&cluster, "--timeout 1s", "trap 'echo term; exit' TERM; sleep 600 & wait").exits(124);
    assert_eq!(ran.stdout, "term\n");
    on(&cluster, &format!("--image {APP}"), &["nonesuch"]).finish().exits(127).says("in the image");
    on(&cluster, &format!("--direct --count 2 --image {APP}"), &["true"]).finish().exits(0);
}

#[test]
fn a_container_that_was_built_ahead_serves_only_a_task_of_its_image_and_limits() {
    let Some(cluster) = with_busybox("", |image| image.layer(Layer::new().file("which", "app\n"))) else {
        return;
    };
    let other = Image::new().layer(Layer::busybox().unwrap()).layer(Layer::new().file("which", "other\n"));
    import(&cluster, &other, "127.0.0.1:1/other");
    let script = "cat /which; dd if=/dev/zero of=/dev/null bs=64M count=1";
    for _ in 0..2 {
        in_container(&cluster, "--mem 32MiB", script).exits(137);
        assert_eq!(in_container(&cluster, "--mem 128MiB", script).exits(0).stdout, "app\n");
        let ran = on(&cluster, "--image 127.0.0.1:1/other --mem 128MiB --shell", &[script]).finish();
        assert_eq!(ran.exits(0).stdout, "other\n");
    }
    let launchers = children_of(cluster.agents["a"].pid());
    wait_until("the last one's dismissal", || {
        launchers.iter().all(|&launcher| children_of(launcher).is_empty())
    });
}

#[test]
fn a_check_leaves_no_process_in_its_container() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let (left, hung, scratch) = (Sleep::new(), Sleep::new(), Scratch::new());
    let (volume, check) = (
        format!("{}:/v", scratch.file("")),
        format!("test -e /v/calm && exit; echo >> /v/checks; {left} & test -e /v/hang && {hung}; false"),
    );
    let flags = format!(
        "--volume {volume} --health-interval 10ms --health-timeout 200ms --health-grace 1h -- sleep 600"
    );
    start_in_container(&cluster, &check, &flags).finish().exits(0);
    wait_until("some checks", || scratch.lines("checks").len() > 2);
    scratch.create("hang");
    wait_until("one that hangs", || hung.running() > 0);
    scratch.create("calm");
    wait_until("their end", || left.running() + hung.running() == 0);
}

#[test]
fn containers_die_with_their_agent() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let sleep = Sleep::new();
    submitted(&cluster, &format!("--image {APP} --shell"), &[&format!("exec {sleep}")]);
    sleep.wait_for(1);
    cluster.agents["a"].signal(Signal::KILL);
    sleep.wait_for(0);
}

#[test]
fn an_image_is_collected_once_nothing_uses_it() {
    let Some(cluster) = with_busybox("--keep-images 1s", |image| image) else { return };
    let unpacked = |part| fs::read_dir(cluster.state_dir().join("unpacked").join(part)).unwrap().count();
    in_container(&cluster, "", "sleep 3; ls /bin/ls").exits(0);
    wait_until("a collection", || unpacked("roots") + unpacked("layers") == 0);
    in_container(&cluster, "", "true").exits(0);
}

#[test]
fn an_agent_that_runs_no_containers_leaves_them_to_one_that_does() {
    let Some(mut cluster) = with_busybox("--isolation none --cpus 8", |image| image) else { return };
    in_container(&cluster, "", "true").exits(126).says("runs no containers");
    cluster.add_agent("b", &["--cpus", "1"]);
    assert_eq!(in_container(&cluster, "--count 2 --json", "true").exits(0).column("agent"), ["b", "b"]);
}

#[test]
fn nginx_drops_its_privileges_in_a_container_and_serves() {
    let found =
        std::process::Command::new("sh").args(["-c", "PATH=$PATH:/usr/sbin command -v nginx"]).finish();
    let Some(nginx) = found.stdout.lines().next() else { return skip("nginx") };
    let layer = Layer::new()
        .host_program("bin/nginx", nginx)
        .file("etc/passwd", "www:x:33:33::/:/bin/false\n")
        .file("etc/group", "www:x:33:\n")
        .file("srv/index.html", "hello")
        .dir("var/lib/nginx");
    let Some(cluster) = with_busybox("", |image| image.layer(layer)) else { return };
    let config = "daemon off; user www; pid /pid; events {} http { access_log /dev/stdout; server { listen 127.0.0.1:$PORT0; root /srv; } }";
    let script = format!("echo \"{config}\" > /conf; exec nginx -e stderr -c /conf");
    let flags = "--ports 1 --mem 64MiB --health-http / --wait --json --shell --";
    let started =
        start_in_container(&cluster, "ps | grep -q 'www.*[n]ginx: worker'", flags).arg(script).finish();
    let address = format!("127.0.0.1:{}", started.exits(0).json()[0]["members"][0]["ports"][0]);
    let mut page = String::new();
    let mut stream = TcpStream::connect(&address).unwrap();
    std::io::Write::write_all(&mut stream, b"GET /?mark HTTP/1.0\r\n\r\n")
        .and_then(|()| stream.read_to_string(&mut page))
        .unwrap();
    assert!(page.ends_with("\r\n\r\nhello"), "{page}");
    wait_for("its access log", || about(&cluster, "service logs web").stdout.find("/?mark"));
    about(&cluster, "service stop web --wait").exits(0);
    assert!(TcpStream::connect(&address).is_err());
}

#[test]
fn a_container_sees_sys_and_its_own_cgroup_and_can_change_neither() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let script =
        "cd /sys/fs/cgroup; limit=$(ls memory.max memory/memory.limit_in_bytes 2>/dev/null); cat $limit
        cut -d: -f3 /proc/self/cgroup | sort -u; ls /sys/firmware; test -s /sys/devices/system/cpu/online
        ! echo 1G >$limit && ! mkdir $(dirname $limit)/new && ! grep ' /sys[^ ]* rw' /proc/self/mountinfo";
    // The later tasks get containers that were built ahead.
    for mib in [48, 64] {
        let ran = in_container(&cluster, &format!("--mem {mib}MiB --count 3 -j 1"), script).exits(0);
        assert_eq!(ran.stdout, format!("{}\n/\n", mib << 20).repeat(3));
    }
}

#[test]
fn java_in_a_container_sizes_its_heap_by_the_limit() {
    if lacks_program("java") {
        return;
    }
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let java = sh("readlink -f $(command -v java)").stdout;
    let home = std::path::Path::new(java.trim()).ancestors().nth(2).unwrap().to_str().unwrap();
    let dirs =
        ["/usr/lib", "/lib", "/lib64", "/etc", home].into_iter().filter(|dir| fs::exists(dir).unwrap());
    let volumes = String::from_iter(dirs.map(|dir| format!(" --volume {dir}:{dir}:ro")));
    let script =
        format!("{} -XX:+PrintFlagsFinal -version | awk '$2 == \"MaxHeapSize\" {{ print $4 }}'", java.trim());
    assert_eq!(
        in_container(&cluster, &format!("--mem 512MiB{volumes}"), &script).exits(0).numbers(),
        [128 << 20]
    );
}

#[test]
fn a_container_is_asked_to_end_with_its_images_stop_signal() {
    let quits = |image: Image| image.edit(|config| config["config"]["StopSignal"] = "SIGUSR1".into());
    let Some(cluster) = with_busybox("", quits) else { return };
    let script = "trap 'echo term; exit' TERM; trap 'echo usr1; exit' USR1; while :; do sleep 0.05; done";
    assert_eq!(in_container(&cluster, "--timeout 1s", script).exits(124).stdout, "usr1\n");
}

#[test]
fn a_program_under_a_shell_gets_its_grace_in_a_container() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let scratch = Scratch::new();
    let flags = format!("--timeout 1s --kill-grace 1h --volume {}:/v", scratch.file(""));
    in_container(&cluster, &flags, &crate::commands::processes::slow_to_stop("/v")).exits(124);
    assert!(scratch.path("saved").exists());
}

#[test]
fn a_script_with_no_interpreter_line_is_run_by_the_images_sh() {
    let script = || Layer::new().file("bin/script", "echo $0 $1").mode(0o755);
    let Some(cluster) = with_busybox("", |image| image.layer(script())) else { return };
    assert_eq!(
        on(&cluster, &format!("--image {APP}"), &["script", "a"]).finish().exits(0).stdout,
        "/bin/script a\n"
    );
    import(&cluster, &Image::new().layer(script()), "127.0.0.1:1/bare");
    on(&cluster, "--image 127.0.0.1:1/bare", &["script"]).finish().exits(126).says("/bin/sh in the image");
}

#[test]
fn calls_reach_an_executor_in_a_container_through_its_rings() {
    use crate::cluster::calls;

    let Some(mut cluster) = with_busybox("", |image| image) else { return };
    cluster.stay_local();
    let (mut job, executor) = (calls::job(), std::env::current_exe().unwrap());
    job.image = Some(APP.into());
    // The executor is this test program, which is linked dynamically.
    for path in
        [executor.to_str().unwrap(), "/lib", "/lib64"].into_iter().filter(|path| fs::exists(path).unwrap())
    {
        job.volumes.push(kaon_client::Volume { source: path.into(), target: path.into(), read_only: true });
    }
    let pool = cluster.client().into_pool(&job).unwrap();
    assert_eq!(calls::text(pool.call("pid ")), "2");
    cluster.agents["a"].signal(Signal::STOP);
    assert_eq!(calls::text(pool.call("echo without the agent")), "without the agent");
    cluster.agents["a"].signal(Signal::CONT);
}
