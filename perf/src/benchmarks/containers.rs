//! Containers: how fast they start, however many there are, and what it costs to watch them.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use kaon_client::{Client, Event, Job, Variable, Volume};
use kaon_stats::Samples;
use kaon_testbed::images::{Image, Layer};
use kaon_testbed::{Cluster, Process, Scraper, children_of, status_bytes, wait_until};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::TRUE;
use super::latency::bare_spawns;
use super::variants::{OneTask, on_own_client};
use crate::floor::Floor;
use crate::measure::{Subject, fastest, interleave, run_job, time};
use crate::peers::find_program;
use crate::report::{BenchmarkReport, Bound, Unit};
use crate::{Settings, crowd};

pub(super) const IMAGE: &str = "127.0.0.1:1/perf";
pub(super) const REPEATS: usize = 200;
pub(super) const MOST: usize = 1000;

/// A cluster with an image, and containers that keep running.
pub(super) struct Yard {
    /// Each container lives as long as its client.
    residents: Vec<Client>,
    pub cluster: Cluster,
}

impl Yard {
    /// The image has busybox, and the host's own `/bin/true` with its libraries, as the floor does.
    fn layers() -> Result<[Layer; 2]> {
        Ok([
            Layer::busybox().context("it needs busybox-static")?,
            Layer::new().host_program("bin/true", TRUE[0]),
        ])
    }

    pub fn new(kaon: &Path) -> Result<Self> {
        Self::with_flags(kaon, &[], &[])
    }

    pub fn with_flags(kaon: &Path, of_master: &[&str], of_agent: &[&str]) -> Result<Self> {
        let (mut cluster, archive) = (Cluster::start(kaon, of_master), tempfile::NamedTempFile::new()?);
        cluster.stay_local();
        cluster.add_agent("a", &[&["--cpus", "32", "--mem", "256GiB"], of_agent].concat());
        Self::layers()?.into_iter().fold(Image::new(), Image::layer).write_oci_tar(archive.path(), "perf");
        let import = cluster.kaon(&["image", "import", "--name", IMAGE]).arg(archive.path()).output()?;
        ensure!(import.status.success(), "{}", String::from_utf8_lossy(&import.stderr));
        one_container(&mut cluster.client())?;
        Ok(Self { residents: Vec::new(), cluster })
    }

    /// Starts one more, and gives the time from its submission to its first output.
    fn add_resident(&mut self) -> Result<u64> {
        let (mut client, mut job) =
            (self.cluster.client(), small_job(&["sh", "-c", "echo; exec sleep 3600"]));
        job.live = true;
        let started = Instant::now();
        let mut run = client.run(job)?;
        let event = run.next_event()?;
        let took = started.elapsed().as_nanos() as u64;
        ensure!(matches!(event, Some(Event::Output(_))), "a container didn't start");
        std::mem::forget(run);
        self.residents.push(client);
        Ok(took)
    }

    /// Returns once the agent's statistics have that many.
    pub fn fill_to(&mut self, count: usize) -> Result<()> {
        (self.residents.len()..count).try_for_each(|_| self.add_resident().map(drop))?;
        let mut scraper = self.cluster.scraper("a");
        wait_until("every container's statistics", || {
            let entries: Vec<Value> =
                serde_json::from_slice(scraper.get("/monitor/statistics").1).unwrap_or_default();
            entries.iter().filter(|entry| entry["statistics"]["processes"] == 1).count() == count
        });
        Ok(())
    }

    fn agent(&self) -> u32 {
        self.cluster.agents["a"].pid()
    }

    /// Inits share their launcher's memory, so this has theirs too.
    fn resident_bytes(&self) -> u64 {
        children_of(self.agent())
            .into_iter()
            .chain([self.agent()])
            .filter_map(|pid| status_bytes(pid, "VmRSS"))
            .sum()
    }
}

impl Drop for Yard {
    /// What follows must not be timed beside the death of a thousand containers.
    fn drop(&mut self) {
        for agent in self.cluster.agents.values_mut() {
            agent.signal(Signal::TERM);
            agent.wait();
        }
        std::thread::sleep(Duration::from_secs(2));
    }
}

fn small_job(command: &[&str]) -> Job {
    let mut job = Job::new(command);
    (job.image, job.needs.milli_cpus.0, job.needs.mem_bytes) = (Some(IMAGE.into()), 20, 128 << 20);
    job
}

pub(super) fn containers(kaon: &Path) -> Result<OneTask> {
    let yard = Yard::new(kaon)?;
    Ok(on_own_client(yard.cluster.client(), yard, one_container))
}

pub(super) fn one_container(client: &mut Client) -> Result<()> {
    one_container_with(client, |_| {})
}

pub(super) fn one_container_with(client: &mut Client, change: impl FnOnce(&mut Job)) -> Result<()> {
    let mut job = small_job(TRUE);
    change(&mut job);
    // The floor has them.
    job.env = std::env::vars_os().map(|(name, value)| Variable { name, value: Some(value) }).collect();
    ensure!(run_job(client, job, drop)? == 1, "the result is missing");
    Ok(())
}

/// Runs a benchmark on a crowded host, if this one can run containers.
pub(super) fn crowded(
    report: &mut BenchmarkReport,
    benchmark: impl FnOnce(&mut BenchmarkReport) -> Result<()> + Send,
) -> Result<()> {
    if rustix::fs::access("/sys/fs/cgroup", rustix::fs::Access::WRITE_OK).is_err() {
        report.notes.push("skipped: it needs root".into());
        return Ok(());
    }
    let maximum = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: maximum, maximum },
    )?;
    crowd::within(|| benchmark(report))
}

/// Makes runc's own default bundle of the same files, with the same limits, on the host's network.
fn runc(bundle: &Path) -> Result<Command> {
    let root = bundle.join("rootfs");
    fs::create_dir(&root)?;
    for layer in Yard::layers()? {
        fs::write(bundle.join("layer"), layer.tar())?;
        ensure!(
            Command::new("tar").arg("-xf").arg(bundle.join("layer")).current_dir(&root).status()?.success()
        );
    }
    ensure!(Command::new("runc").arg("spec").current_dir(bundle).status()?.success());
    let mut config: Value = serde_json::from_slice(&fs::read(bundle.join("config.json"))?)?;
    (config["process"]["args"], config["process"]["terminal"]) = (json!(TRUE), false.into());
    config["linux"]["namespaces"] = ["pid", "ipc", "uts", "mount"].map(|kind| json!({"type": kind})).into();
    (config["linux"]["resources"]["memory"], config["linux"]["resources"]["cpu"]) =
        (json!({"limit": 128 << 20}), json!({"shares": 20}));
    fs::write(bundle.join("config.json"), config.to_string())?;
    let mut runc = Command::new("runc");
    runc.args(["--root", "state", "run"])
        .arg(format!("kaon-perf-{}", std::process::id()))
        .current_dir(bundle);
    Ok(runc)
}

pub fn single(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let (yard, floor, bundle) = (Yard::new(&settings.kaon)?, Floor::new(TRUE)?, tempfile::tempdir()?);
        let mut client = yard.cluster.client();
        let mut subjects = vec![Subject::timed("kaon", REPEATS, || one_container(&mut client))];
        subjects.extend(bare_spawns(&floor));
        let (mut other_client, source) = (yard.cluster.client(), bundle.path());
        subjects.push(Subject::timed("kaon, with a volume: never built ahead", REPEATS, move || {
            let volumes = vec![Volume { source: source.into(), target: "/data".into(), read_only: true }];
            one_container_with(&mut other_client, |job| job.volumes = volumes)
        }));
        match find_program("runc").filter(|_| !settings.no_peers) {
            Some(_) => {
                let mut runc = runc(bundle.path())?;
                subjects.push(Subject::timed("runc run", 5, move || match runc.output()? {
                    ran if ran.status.success() => Ok(()),
                    ran => bail!("runc failed: {}", String::from_utf8_lossy(&ran.stderr)),
                }));
            }
            None => report.notes.push("runc is left out".into()),
        }
        let found =
            crowd::polled(yard.cluster.scraper("a"), |_| interleave(settings.rounds, subjects, report))?;
        report.ratio_target(
            "kaon / the faster floor",
            found[0].1.ratio_to(fastest(&found[1..3])),
            Bound::AtMost(2.5),
        );
        found.get(4).inspect(|(_, runc)| {
            report.ratio_target("runc / kaon", runc.ratio_to(&found[0].1), Bound::AtLeast(5.0))
        });
        Ok(())
    })
}

/// One start says little, so the 100th stands for the ten up to it, and so does the 1,000th.
pub fn density(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let mut places = [("1st to 10th", 10), ("91st to 100th", 100), ("991st to 1,000th", MOST)]
            .map(|it| (it, Samples::default()));
        for _ in 0..settings.rounds {
            let mut yard = Yard::new(&settings.kaon)?;
            let times: Vec<u64> = crowd::polled(yard.cluster.scraper("a"), |_| {
                (0..MOST).map(|_| yard.add_resident()).collect()
            })?;
            places
                .iter_mut()
                .for_each(|((_, last), samples)| samples.add_round(times[*last - 10..*last].to_vec()));
        }
        places.iter().for_each(|((label, _), samples)| report.row(label, Unit::Nanoseconds, samples));
        for ((label, _), samples) in &places[1..] {
            report.ratio_target(
                &format!("{label} / the first ten"),
                samples.ratio_to(&places[0].1),
                Bound::AtMost(1.25),
            );
        }
        Ok(())
    })
}

pub fn scrape(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let mut yard = Yard::new(&settings.kaon)?;
        let (own_before, host_before) = (yard.resident_bytes(), available_bytes()?);
        yard.fill_to(140)?;
        time_scrapes(settings, &yard, 2e6, report)?;
        launch_under_scrapes(settings, &yard, report)?;

        yard.fill_to(MOST)?;
        let collector = thread_named(yard.agent(), "collector")?;
        let used_ns = || {
            anyhow::Ok(
                fs::read_to_string(format!("/proc/{collector}/schedstat"))?
                    .split(' ')
                    .next()
                    .unwrap_or_default()
                    .parse::<f64>()?,
            )
        };
        let before_ns = used_ns()?;
        let took_ns = time(|| time_scrapes(settings, &yard, 10e6, report))?;
        let millionths = (used_ns()? - before_ns) / took_ns as f64 * 1e6;
        report.target(
            "the collector at 1,000, part of a core",
            Unit::Millionths,
            millionths,
            Bound::AtMost(30_000.0),
        );
        match find_program("strace") {
            Some(_) => report.target(
                "files that it opens in 12 s",
                Unit::Count,
                count_opens(collector)?,
                Bound::AtMost(0.0),
            ),
            None => report.notes.push("its opens are not counted: strace is not installed".into()),
        }
        let own = (yard.resident_bytes() - own_before) as f64 / MOST as f64;
        report.target(
            "agent, launcher and inits, for each container",
            Unit::Bytes,
            own,
            Bound::AtMost(200e3),
        );
        let host = host_before.saturating_sub(available_bytes()?) / MOST as u64 / 1000;
        report.notes.push(format!("the whole host has {host} kB less for each: with the kernel's part, the container's own process and its client"));
        Ok(())
    })
}

fn time_scrapes(settings: &Settings, yard: &Yard, most_ns: f64, report: &mut BenchmarkReport) -> Result<()> {
    let mut scraper = yard.cluster.scraper("a");
    let (count, bytes) = (yard.residents.len(), crowd::scrape(&mut scraper)?);
    let (mut scrapers, mut times) = ([scraper, bare_server(bytes / 2)?], [Vec::new(), Vec::new()]);
    for at in (0..2).cycle().take(40 * settings.rounds) {
        std::thread::sleep(crowd::POLL_INTERVAL / 2);
        times[at].push(time(|| crowd::scrape(&mut scrapers[at]).map(drop))?);
    }
    let [kaon, floor] = times.map(|times| {
        let mut samples = Samples::default();
        samples.add_round(times);
        samples
    });
    report.row(&format!("both pages, {count} containers, {} kB", bytes / 1000), Unit::Nanoseconds, &kaon);
    report.row("floor, a thread that has those bytes", Unit::Nanoseconds, &floor);
    report.estimate_target(&format!("p99 at {count}"), Unit::Nanoseconds, kaon.p99(), Bound::AtMost(most_ns));
    Ok(())
}

/// Answers every request with a page of this size.
fn bare_server(bytes: usize) -> Result<Scraper> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let (scraper, (mut stream, _)) =
        (Scraper::new(&listener.local_addr()?.to_string(), ""), listener.accept()?);
    let answer = format!("HTTP/1.1 200 OK\r\ncontent-length: {bytes}\r\n\r\n{}", " ".repeat(bytes));
    stream.set_nodelay(true)?;
    std::thread::spawn(move || {
        while stream.read(&mut [0; 1024]).is_ok_and(|count| count > 0)
            && stream.write_all(answer.as_bytes()).is_ok()
        {}
    });
    Ok(scraper)
}

fn launch_under_scrapes(settings: &Settings, yard: &Yard, report: &mut BenchmarkReport) -> Result<()> {
    let found = crowd::polled(yard.cluster.scraper("a"), |switch| {
        let subject = |(label, is_on)| {
            let mut client = yard.cluster.client();
            Subject::timed(label, REPEATS / 2, move || {
                switch.store(is_on, Ordering::Relaxed);
                one_container(&mut client)
            })
        };
        let subjects = [("a launch, with the scraper", true), ("a launch, without it", false)].map(subject);
        interleave(4 * settings.rounds, subjects.into(), report)
    })?;
    report.ratio_target(
        "a launch with the scraper / without",
        found[0].1.ratio_to(&found[1].1),
        Bound::AtMost(1.05),
    );
    Ok(())
}

fn thread_named(pid: u32, name: &str) -> Result<u32> {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    let found = threads
        .find(|thread| fs::read_to_string(thread.path().join("comm")).is_ok_and(|it| it.trim() == name));
    Ok(found.context("there is no such thread")?.file_name().to_string_lossy().parse()?)
}

fn count_opens(thread: u32) -> Result<f64> {
    let mut strace = Command::new("strace");
    let mut strace =
        Process::spawn(strace.args(["-e", "%file,pread64", "-p", &thread.to_string()]).stdout(Stdio::null()));
    std::thread::sleep(Duration::from_secs(12));
    strace.signal(Signal::INT);
    strace.wait();
    let log = strace.log();
    ensure!(log.contains("pread64"), "strace saw no sample: {log}");
    Ok(log.lines().filter(|line| !line.starts_with("pread64") && !line.starts_with("strace:")).count() as f64)
}

fn available_bytes() -> Result<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo")?;
    let field = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"));
    Ok(field.context("the kernel doesn't say")?.trim().parse::<u64>()? * 1024)
}
