//! Images and large sent files outlast a leader and its disk.

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::wait_until;
use rustix::process::Signal;

use super::*;

fn image(number: usize) -> Image {
    Image::new().layer(Layer::new().file("data", noise(700_000 + number)))
}

fn images(cluster: &Cluster) -> Vec<serde_json::Value> {
    about(cluster, "image list --json").exits(0).json()
}

#[test]
fn images_outlast_the_leader_and_a_master_that_was_away_brings_no_removed_one_back() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let flags = format!("--etcd {}", etcd.urls());
    let mut cluster = elected_with(0, &flags);
    import(&cluster, &image(1), "early").exits(0).says("no standby is connected");
    cluster.add_standby(&Vec::from_iter(flags.split(' ')));
    wait_until("the standby to copy", || import(&cluster, &image(2), "late").exits(0).stderr.is_empty());
    // A copy of the leader's marker doesn't make the standby's library pass for a shared one.
    let standby_dir = cluster.state_dir().with_file_name("standby-0");
    std::fs::copy(cluster.state_dir().join("leader"), standby_dir.join("leader")).unwrap();
    import(&cluster, &image(4), "late");
    let before = images(&cluster);
    cluster.master.signal(Signal::TERM);
    cluster.master.wait();
    assert_eq!((images(&cluster), before.len()), (before.clone(), 2));

    // The first master misses these changes, and then leads before the other has copied them to it.
    about(&cluster, "image remove early").exits(0);
    import(&cluster, &image(3), "late").exits(0);
    let after = images(&cluster);
    cluster.standbys[0].signal(Signal::STOP);
    cluster.restart_master_with(&Vec::from_iter(flags.split(' ')));
    wait_for_lead(&cluster.master);
    assert_eq!(images(&cluster).len(), 0, "it has neither the removed image nor the outdated one");
    cluster.standbys[0].signal(Signal::CONT);
    wait_until("the other to send its image", || images(&cluster) == after);
}

#[test]
fn masters_that_share_a_library_copy_nothing() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let scratch = Scratch::new();
    let cluster = elected(&etcd, 1, &format!("--library-dir {}", scratch.file("library")));
    wait_until("the standby to connect", || import(&cluster, &image(1), "app").exits(0).stderr.is_empty());
    about(&cluster, "image remove app").exits(0);
    import(&cluster, &image(1), "app").exits(0);
    let before = images(&cluster);
    cluster.master.signal(Signal::TERM);
    wait_for_lead(&cluster.standbys[0]);
    assert_eq!((images(&cluster), before.len()), (before.clone(), 1));
}

#[test]
fn sent_files_that_etcd_has_no_room_for_outlast_the_leader() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (mut cluster, dir) = (elected(&etcd, 1, "--etcd-quota 64MiB"), Scratch::new());
    dir.write("large", noise(17 << 20));
    let submit =
        || dir.run(submit(&cluster, "--on name=b --send large", &["cmp", "large", &dir.file("large")]));
    wait_until("the standby to copy", || !submit().exits(0).stderr.contains("copy"));
    cluster.master.signal(Signal::TERM);
    wait_for_lead(&cluster.standbys[0]);
    about(&cluster, "jobs").exits(0);
    cluster.add_agent("b", &["--cpus", "1"]);
    about(&cluster, "wait last").exits(0);
}
