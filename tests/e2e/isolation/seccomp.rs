//! The system calls that a container may make.

use kaon_testbed::images::Layer;
use kaon_testbed::wait_until;

use crate::harness::*;

/// It prints the error of each call, after it has started a thread and a process as the C library does.
const PROGRAM: &str = r#"
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define TRY(name, ...) printf(#name " %s\n", syscall(SYS_##name, __VA_ARGS__) < 0 ? strerrorname_np(errno) : "ok")

static void *nothing(void *value) { return value; }

int main(void) {
    pthread_t thread;
    char *argv[] = {"true", NULL};
    int child, status;
    if (pthread_create(&thread, NULL, nothing, NULL) || pthread_join(thread, NULL)) return 1;
    if (posix_spawn(&child, "/bin/true", NULL, NULL, argv, argv + 1) || wait(&status) < 0 || status) return 2;
    TRY(clone3, NULL, 0L, 0L);
    TRY(io_uring_setup, 0L, NULL);
    TRY(keyctl, 0L, -3L, 0L);
    TRY(perf_event_open, NULL, 0L, -1L, -1L, -1L);
    TRY(unshare, (long)CLONE_FILES);
    TRY(unshare, (long)CLONE_NEWUSER | 1);
}
"#;

#[test]
fn a_container_starts_threads_and_processes_but_risky_calls_fail_unless_its_agent_says_otherwise() {
    if lacks_program("cc") {
        return;
    }
    let scratch = Scratch::new();
    scratch.write("calls.c", PROGRAM);
    sh(&format!("cd {}; cc -pthread -o calls calls.c", scratch.file("")));
    let layer = Layer::new().host_program("bin/calls", scratch.path("calls"));
    let Some(mut cluster) = with_busybox("--cpus 1", |image| image.layer(layer)) else { return };
    // Later tasks get containers that were built ahead.
    let refused = "clone3 ENOSYS\nio_uring_setup ENOSYS\nkeyctl EPERM\nperf_event_open EPERM\nunshare ok\nunshare EPERM\n";
    assert_eq!(in_container(&cluster, "--count 3 --mem 64MiB", "calls").exits(0).stdout, refused.repeat(3));

    let check = "calls | grep -q 'clone3 ENOSYS'";
    start_in_container(&cluster, check, &format!("--health-timeout 1m -- {}", Sleep::new()))
        .finish()
        .exits(0);
    wait_until("a check under the filter", || {
        about(&cluster, "service status web").stdout.contains(" healthy")
    });

    cluster.add_agent("b", &["--no-seccomp"]);
    let unfiltered = in_container(&cluster, "--on name=b", "calls").exits(0).stdout;
    assert!(
        unfiltered.starts_with("clone3 EINVAL\n") && unfiltered.ends_with("unshare EINVAL\n"),
        "{unfiltered}"
    );
}
