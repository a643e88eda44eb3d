//! Countable and indexed resources.

use std::fs;

use kaon_client::Named;
use kaon_testbed::images::Layer;
use kaon_testbed::{Cluster, wait_until};

use crate::cluster::calls;
use crate::harness::*;

const SHOW: &str = "echo ${CUDA_VISIBLE_DEVICES-unset}";

#[test]
fn a_task_sees_its_own_gpus_and_no_others() {
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &["--cpus", "4", "--resource", "gpu=3,5", "--resource", "disk=/a,"]);
    let shown =
        |flags: &str, script| on(&cluster, &format!("--shell {flags}"), &[script]).finish().exits(0).stdout;
    assert_eq!(shown("", SHOW), "\n");
    assert_eq!(shown("--resource gpu=2", SHOW), "3,5\n");
    assert_eq!(
        shown("--resource gpu=1 --env CUDA_VISIBLE_DEVICES=5", "env | grep ^CUDA_VIS"),
        "CUDA_VISIBLE_DEVICES=3\n"
    );
    assert_eq!(shown("--resource disk=1 --direct", "echo $KAON_RESOURCE_DISK"), "/a\n");
    assert_eq!(shown("", "echo ${KAON_RESOURCE_DISK-unset}"), "unset\n");
}

#[test]
fn no_two_tasks_share_an_item_whichever_launcher_starts_them() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    cluster.add_agent("a", &["--cpus", "8", "--shards", "2", "--resource", "gpu=0,1,2"]);
    let held = scratch.file("$CUDA_VISIBLE_DEVICES");
    let script = format!("mkdir {held} && sleep 0.01 && rmdir {held} && {SHOW}");
    let runs = ["", "--direct", "--direct", "--direct"]
        .map(|how| on(&cluster, &format!("--count 20 --shell --resource gpu=1 {how}"), &[&script]).start());
    let mut used = Vec::from_iter(runs.into_iter().flat_map(|run| run.finish().exits(0).numbers()));
    assert_eq!(used.len(), 80);
    used.sort_unstable();
    used.dedup();
    assert_eq!(used, [0, 1, 2]);
}

#[test]
fn shares_of_every_kind_of_work_fill_one_gpu_and_outlast_a_restart() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    cluster.add_agent("a", &["--cpus", "8", "--shards", "2", "--resource", "gpu=4,7"]);
    let script = format!("{SHOW} >> {}; {}", scratch.file("seen"), scratch.gate("end"));
    let file = format!("name = 'filed'\nshell = true\ncommand = '{script}'\nresources = {{ gpu = 0.25 }}\n");
    fs::write(scratch.path("service.toml"), file).unwrap();
    about(&cluster, &format!("service apply {}", scratch.file("service.toml"))).exits(0);
    let first = submitted(&cluster, "--shell --resource gpu=0.25", &[&script]);
    wait_until("both to start", || scratch.lines("seen").len() == 2);
    let later = submitted(&cluster, &format!("--shell --resource gpu=0.5 --after {first}"), &[SHOW]);
    assert_eq!(about(&cluster, "agents --json").json()[0]["leased_resources"]["gpu"], 0.5);
    cluster.restart_master();

    let mut job = calls::job();
    job.needs.named = Named::new([Named::parse_need("gpu=0.25").unwrap()]).unwrap();
    let pool = cluster.client().into_pool(&job).unwrap();
    assert_eq!(calls::text(pool.call(format!("sh {SHOW}"))), "4\n");
    let shown = |flags: &str| on(&cluster, &format!("--shell {flags}"), &[SHOW]).finish().exits(0).stdout;
    assert_eq!(["--resource gpu=0.25 --direct", "--resource gpu=1"].map(shown), ["4\n", "7\n"]);
    assert_eq!(scratch.lines("seen"), ["4", "4"]);
    about(&cluster, "service stop filed").exits(0);
    scratch.create("end");
    about(&cluster, &format!("wait {later}")).exits(0);
    assert!(["4\n", "7\n"].contains(&&*about(&cluster, &format!("logs {later}")).stdout));
}

#[test]
fn a_bad_share_is_refused_with_its_hint() {
    local("--resource gpu=1.5", &["true"]).finish().exits(2).says("a share of one item from 0.001 to 0.999");
    local("--resource gpu=0.5 --resource fpga=0.5", &["true"]).finish().exits(2).says("only one resource");
}

#[test]
fn a_countable_resource_bounds_how_many_run() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    fs::write(scratch.path("agent.toml"), "resource = ['seats=1']\n").unwrap();
    cluster.add_agent("a", &["--cpus", "4", "--config", &scratch.file("agent.toml")]);
    let script = format!(
        "mkdir {0} && sleep 0.01 && rmdir {0} && echo ${{KAON_RESOURCE_SEATS-none}}",
        scratch.file("seat")
    );
    let ran = on(&cluster, "--count 8 --shell --resource seats=1", &[&script]).finish().exits(0);
    assert_eq!(ran.stdout, "none\n".repeat(8));
}

#[test]
fn an_agent_offers_the_gpus_that_are_visible_to_it() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["CUDA_VISIBLE_DEVICES=6,2"], "a", &[]);
    cluster.add_wrapped_agent(&["CUDA_VISIBLE_DEVICES=-1"], "b", &[]);
    assert_eq!(on(&cluster, "--shell --resource gpu=2", &[SHOW]).finish().exits(0).stdout, "6,2\n");
    assert_eq!(on(&cluster, "--shell --on name=b", &[SHOW]).finish().exits(0).stdout, "\n");
    let embedded = local("--shell --resource gpu=1", &[SHOW]).env("CUDA_VISIBLE_DEVICES", "4").finish();
    assert_eq!(embedded.exits(0).stdout, "4\n");
}

#[test]
fn executors_and_instances_hold_their_gpus() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    cluster.add_agent("a", &["--cpus", "4", "--resource", "gpu=0,1,2"]);
    let script = format!("{SHOW} >> {}; exec sleep 600", scratch.file("seen"));
    let file = format!("name = 'filed'\nshell = true\ncommand = '{script}'\nresources = {{ gpu = 1 }}\n");
    fs::write(scratch.path("service.toml"), file).unwrap();
    about(&cluster, &format!("service apply {}", scratch.file("service.toml"))).exits(0);
    cluster
        .kaon(&["service", "start", "flagged", "--resource", "gpu=1", "--shell", "--", &script])
        .finish()
        .exits(0);
    wait_until("both instances", || scratch.lines("seen").len() == 2);
    let mut job = calls::job();
    job.needs.named = Named::new([Named::parse_need("gpu=1").unwrap()]).unwrap();
    let pool = cluster.client().into_pool(&job).unwrap();
    let mut seen = scratch.lines("seen");
    seen.push(calls::text(pool.call(format!("sh {SHOW}"))).trim().into());
    seen.sort();
    assert_eq!(seen, ["0", "1", "2"]);
}

#[test]
fn a_task_with_several_cpus_is_told_how_many_threads_to_run() {
    let threads = |flags: &str, inherited: Option<&str>| {
        let mut run = local(&format!("-j 4 --shell {flags}"), &["echo ${OMP_NUM_THREADS-unset}"]);
        run.env_remove("OMP_NUM_THREADS").envs(inherited.map(|count| ("OMP_NUM_THREADS", count)));
        run.finish().exits(0).stdout
    };
    assert_eq!(threads("", None), "unset\n");
    assert_eq!(threads("--cpus 3.5", None), "3\n");
    assert_eq!(threads("--cpus 3 --env OMP_NUM_THREADS=7", None), "7\n");
    assert_eq!(threads("--cpus 3", Some("8")), "8\n");
}

#[test]
fn a_bad_offer_is_refused_with_its_hint() {
    kaon(&["agent", "--resource", "gpu=0,0"]).finish().exits(2).says("give each item once");
    let twice = ["agent", "--access", "unused", "--resource", "a=1", "--resource", "a=2"];
    kaon(&twice).finish().exits(2).says("give each resource once");
}

#[test]
fn an_embedded_cluster_leaves_its_callers_gpus_alone_and_hands_out_no_others() {
    const ALL: &str =
        "echo ${CUDA_VISIBLE_DEVICES-unset} ${HIP_VISIBLE_DEVICES-unset} ${ROCR_VISIBLE_DEVICES-unset}";
    let shown = |flags: &str, variables: &[(&str, &str)]| {
        let mut run = local(&format!("--shell {flags}"), &[ALL]);
        for name in ["CUDA", "HIP", "ROCR"] {
            run.env_remove(format!("{name}_VISIBLE_DEVICES"));
        }
        run.envs(variables.iter().map(|(name, value)| (format!("{name}_VISIBLE_DEVICES"), value)));
        run.finish().exits(0).stdout
    };
    assert_eq!(shown("", &[]), "unset unset unset\n");
    for list in ["1", "3,1", "-1", "0,0"] {
        assert_eq!(shown("", &[("CUDA", list)]), format!("{list} unset unset\n"));
    }
    assert_eq!(shown("--clean-env", &[("CUDA", "1"), ("ROCR", "2,3")]), "1 unset 2,3\n");
    assert_eq!(shown("--env CUDA_VISIBLE_DEVICES=5", &[("CUDA", "1")]), "5 unset unset\n");
    assert_eq!(shown("--resource gpu=1", &[("CUDA", "3,1")]), "3 unset unset\n");
    assert_eq!(shown("--resource gpu=1", &[("ROCR", "2,3")]), "unset unset 2\n");
    assert_eq!(shown("--resource gpu=1", &[("HIP", "1,0"), ("ROCR", "2,3")]), "unset 1 2,3\n");
    local("--resource gpu=2", &["true"]).env("CUDA_VISIBLE_DEVICES", "1").finish().exits(2);
}

/// A cluster with busybox, whose agent has these flags and a `/dev`, `/proc/driver` and `/var/run/cdi` of its own. Those
/// start out empty but for the usual nodes, and `prepare` is shell code that fills them.
fn with_hardware(prepare: &str, flags: &str) -> Option<Cluster> {
    let base = Layer::busybox().filter(|_| !lacks_root())?;
    let script = format!(
        "mount -t tmpfs none /var/run; mount -t tmpfs none /proc/driver; mkdir /var/run/cdi; mount -t tmpfs none /dev
        mknod -m 666 /dev/null c 1 3; mknod -m 666 /dev/urandom c 1 9; touch /dev/kmsg
        {prepare}
        exec \"$@\""
    );
    let mut cluster = cluster(&[]);
    let wrapper = ["-u", "CUDA_VISIBLE_DEVICES", "unshare", "--mount", "sh", "-ec", &script, "-"];
    cluster.add_wrapped_agent(&wrapper, "a", &Vec::from_iter(flags.split_whitespace()));
    import(&cluster, &kaon_testbed::images::Image::new().layer(base).user("nobody"), APP);
    Some(cluster)
}

#[track_caller]
#[test]
fn a_container_gets_what_the_cdi_file_has_for_its_own_gpu() {
    let scratch = Scratch::new();
    let dir = scratch.file("");
    // The two GPUs are /dev/zero and /dev/full under other names.
    let spec = format!(
        "cdiVersion: 0.5.0
kind: vendor.example/gpu
devices:
- name: \"4\"
  containerEdits:
    deviceNodes:
    - path: /dev/accel/card4
      hostPath: /dev/card4
- name: \"5\"
  containerEdits:
    deviceNodes:
    - {{path: /dev/accel/card5, type: c, major: 1, minor: 7}}
containerEdits:
  env: [DRIVER=42]
  mounts:
  - {{hostPath: {dir}/libgpu.so.550.1, containerPath: /usr/lib64/libgpu.so.550.1, options: [ro, nosuid, bind]}}
  hooks:
  - hookName: createContainer
    path: /usr/bin/nvidia-cdi-hook
    args: [nvidia-cdi-hook, create-symlinks, --link, 'libgpu.so.550.1::/usr/lib64/libgpu.so']
"
    );
    fs::write(scratch.path("gpu.yaml"), spec).unwrap();
    let prepare = format!(
        "cd {dir}; echo driver > libgpu.so.550.1; ln -s libgpu.so.550.1 libgpu.so.1; cp gpu.yaml /var/run/cdi
        mknod -m 600 /dev/card4 c 1 5"
    );
    let Some(cluster) = with_hardware(&prepare, "--cpus 2 --resource gpu=4,5") else { return };
    let script = "echo $(ls /dev/accel) $(head -qc2 /dev/accel/* | wc -c) $CUDA_VISIBLE_DEVICES $DRIVER ${LD_LIBRARY_PATH%%:*} \\
        $(cat ${LD_LIBRARY_PATH#*:}/libgpu.so.1 /usr/lib64/libgpu.so)";
    let shown = |count| {
        let flags = format!("--resource gpu={count} --env LD_LIBRARY_PATH=/own");
        in_container(&cluster, &flags, script).exits(0).stdout
    };
    assert_eq!(shown(1), "card4 2 0 42 /own driver driver\n");
    assert_eq!(shown(2), "card4 card5 4 0,1 42 /own driver driver\n");
    in_container(&cluster, "", "! test -e /dev/accel && test -z \"$DRIVER$CUDA_VISIBLE_DEVICES\"").exits(0);
    fs::remove_file(scratch.path("libgpu.so.550.1")).unwrap();
    in_container(&cluster, "--resource gpu=1", "true")
        .exits(126)
        .says("libgpu.so.550.1, which a CDI file names");
}

#[test]
fn gpus_are_found_before_their_nodes_exist_and_a_container_gets_those_of_its_own() {
    let prepare = "mkdir -p /proc/driver/nvidia/gpus/0000:01:00.0 /proc/driver/nvidia/gpus/0000:02:00.0";
    let Some(cluster) = with_hardware(prepare, "--cpus 2") else { return };
    assert_eq!(on(&cluster, "--shell --resource gpu=2", &[SHOW]).finish().exits(0).stdout, "0,1\n");
    let make_nodes = "for name in nvidia0 nvidia1 nvidiactl nvidia-uvm; do mknod /dev/$name c 1 5; done";
    on(&cluster, "--shell", &[make_nodes]).finish().exits(0);
    let sleep = Sleep::new();
    submitted(&cluster, "--resource gpu=1 --shell", &[&format!("exec {sleep}")]);
    sleep.wait_for(1);
    let ran = in_container(
        &cluster,
        "--resource gpu=1",
        "echo /dev/nvidia* $CUDA_VISIBLE_DEVICES; : <>/dev/nvidia1",
    );
    assert_eq!(ran.exits(0).stdout, "/dev/nvidia-uvm /dev/nvidia1 /dev/nvidiactl 0\n");
}

#[test]
fn a_device_reaches_a_container_as_a_volume_or_as_an_item() {
    let prepare = "mkdir /dev/bus; mknod -m 666 /dev/bus/one c 1 5; mknod -m 600 /dev/fpga0 c 1 5";
    let Some(cluster) = with_hardware(prepare, "--resource fpga=/dev/fpga0,") else { return };
    for (flags, path) in [
        ("--volume /dev/bus/one:/dev/one", "/dev/one"),
        ("--volume /dev/bus/one:/dev/a/b:ro", "/dev/a/b"),
        ("--volume /dev/bus:/dev/bus", "/dev/bus/one"),
        ("--volume /dev/bus/one:/one", "/one"),
        ("--resource fpga=1", "$KAON_RESOURCE_FPGA"),
    ] {
        let script = format!("head -c3 {path} | wc -c; echo >/dev/null; echo >/dev/shm/x");
        assert_eq!(in_container(&cluster, flags, &script).exits(0).stdout, "3\n", "{flags}");
    }
    in_container(&cluster, "", "! ls /dev/one && ! ls /dev/fpga0").exits(0);
}
