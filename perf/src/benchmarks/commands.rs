//! Commands that avoid an exec for each input, or that move much data. Each contender is a line of `sh`.

use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use kaon_testbed::{Cluster, Process};
use tempfile::TempDir;

use crate::measure::{Subject, interleave, time};
use crate::report::{BenchmarkReport, Bound};
use crate::{Settings, delay_line, peers};

const GIB: u64 = 1 << 30;

/// Where the scripts of one benchmark run. They have `$KAON`, `$PYTHON` and `$CPUS`.
struct Workbench<'a> {
    settings: &'a Settings,
    dir: TempDir,
}

impl<'a> Workbench<'a> {
    fn new(settings: &'a Settings) -> Result<Self> {
        Ok(Self { settings, dir: TempDir::new()? })
    }

    fn shell(&self, script: &str) -> Result<Command> {
        let mut shell = Command::new("sh");
        shell.args(["-c", script]).current_dir(&self.dir).stdin(Stdio::null());
        shell.env("KAON", std::path::absolute(&self.settings.kaon)?).env("PYTHON", &self.settings.python);
        // kaon gives each task one thread, and so does this for its peers.
        shell.env("CPUS", std::thread::available_parallelism()?.to_string()).env("OMP_NUM_THREADS", "1");
        Ok(shell)
    }

    /// Returns what it prints. It must succeed, and print nothing on stderr.
    fn run(&self, script: &str) -> Result<String> {
        let ran = self.shell(script)?.output()?;
        ensure!(
            ran.status.success() && ran.stderr.is_empty(),
            "{script}:\n{}",
            String::from_utf8_lossy(&ran.stderr)
        );
        Ok(String::from_utf8_lossy(&ran.stdout).trim().into())
    }

    /// A script that must print this number.
    fn subject(&self, label: &'static str, script: impl Into<String>, number: u64) -> Subject<'_> {
        let script = script.into();
        Subject::timed(label, 1, move || {
            let printed = self.run(&script)?;
            ensure!(printed == number.to_string(), "{script} printed {printed}, and not {number}");
            Ok(())
        })
    }

    fn rounds(&self) -> usize {
        self.settings.rounds.div_ceil(3)
    }
}

pub fn warm(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let bench = Workbench::new(settings)?;
    // A shim, such as pyenv's, would slow down only the cold starts.
    let python = bench.run("$PYTHON -c 'import sys; print(sys.executable)'")?;
    for (imports, labels, least) in [
        ("numpy", ["--warm, NumPy", "xargs -P, NumPy"], 25.0),
        (
            "argparse, json, logging",
            ["--warm, three standard modules", "xargs -P, three standard modules"],
            8.0,
        ),
    ] {
        if bench.run(&format!("{python} -c 'import {imports}'")).is_err() {
            report.notes.push(format!("{} is left out: its library is not installed", labels[0]));
            continue;
        }
        fs::write(
            bench.dir.path().join("script.py"),
            format!("import sys, {imports}\nprint(sys.argv[1])\n"),
        )?;
        let through = |runner: &str| format!("seq 1000 | {runner} {python} script.py | wc -l");
        let subjects = vec![
            bench.subject(labels[0], through("$KAON run --local --warm --lines - --"), 1000),
            bench.subject(labels[1], through("xargs -P $CPUS -n 1"), 1000).slow(),
        ];
        let found = interleave(bench.rounds(), subjects, report)?;
        report.ratio_target(
            &format!("{} / --warm", labels[1]),
            found[1].1.ratio_to(&found[0].1),
            Bound::AtLeast(least),
        );
    }
    Ok(())
}

pub fn batch(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let bench = Workbench::new(settings)?;
    let bytes = bench.run("seq 10000000 | tee lines | wc -c")?.parse()?;
    let subjects = vec![
        bench.subject(
            "kaon run --batch auto",
            "$KAON run --local --batch auto -- echo < lines | wc -c",
            bytes,
        ),
        bench.subject("xargs -P", "xargs -P $CPUS echo < lines | wc -c", bytes),
    ];
    let found = interleave(bench.rounds(), subjects, report)?;
    report.ratio_target("kaon / xargs", found[0].1.ratio_to(&found[1].1), Bound::AtMost(1.0));
    Ok(())
}

/// Writes that many bytes in lines of 64, and returns how many lines they are.
fn write_lines(path: &Path, bytes: u64) -> Result<u64> {
    let mut file = BufWriter::new(fs::File::create(path)?);
    (0..bytes / 64).try_for_each(|line| writeln!(file, "{line:063}"))?;
    // Otherwise the kernel would write it back during a measurement.
    file.into_inner()?.sync_all()?;
    Ok(bytes / 64)
}

pub fn pipe(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let bench = Workbench::new(settings)?;
    let lines = write_lines(&bench.dir.path().join("lines"), 2 * GIB)?;
    let through =
        |runner: &str| format!("cat lines | {runner} wc -l | awk '{{ sum += $1 }} END {{ print sum }}'");
    let mut subjects = vec![
        bench.subject("kaon run --pipe", through("$KAON run --local --pipe --"), lines),
        bench.subject("one wc -l", through(""), lines),
    ];
    match peers::parallel(1, &[]).filter(|_| !settings.no_peers) {
        Some(_) => subjects.push(bench.subject("parallel --pipe", through("parallel --pipe"), lines).slow()),
        None => report.notes.push("GNU parallel is left out".into()),
    }
    let found = interleave(bench.rounds(), subjects, report)?;
    if let Some((_, parallel)) = found.get(2) {
        report.ratio_target("parallel / kaon", parallel.ratio_to(&found[0].1), Bound::AtLeast(5.0));
    }
    Ok(())
}

pub fn stream(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (bench, source) = (Workbench::new(settings)?, format!("head -c {GIB} /dev/zero"));
    let subjects = vec![
        bench.subject("a bare pipe", format!("{source} | wc -c"), GIB),
        bench.subject("a task's output", format!("$KAON run --local -- {source} | wc -c"), GIB),
        bench.subject("a task's stdin", format!("{source} | $KAON run --local -- wc -c"), GIB),
        bench.subject(
            "a task's output, with --retries",
            format!("$KAON run --local --retries 1 -- {source} | wc -c"),
            GIB,
        ),
    ];
    let found = interleave(bench.rounds(), subjects, report)?;
    for (what, samples) in &found[1..] {
        report.ratio_target(
            &format!("{what} / a bare pipe"),
            samples.ratio_to(&found[0].1),
            Bound::AtMost(1.5),
        );
    }
    Ok(())
}

pub fn remote_stream(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    std::thread::scope(|scope| {
        let measure = scope.spawn(|| {
            if let Err(error) = delay_line::enter(Duration::from_millis(20)) {
                report.notes.push(format!("it is left out: {error:#}"));
                return Ok(());
            }
            over_tls(settings, "127.0.0.1", GIB, ["a task's output", "openssl's stream"], report)?;
            over_tls(
                settings,
                delay_line::FAR,
                GIB / 2,
                ["a task's output, delayed", "openssl's stream, delayed"],
                report,
            )
        });
        measure.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// The sender reaches the receiver at `host`. The client is on the master's host. The ports are free in this namespace.
fn over_tls(
    settings: &Settings,
    host: &str,
    bytes: u64,
    labels: [&'static str; 2],
    report: &mut BenchmarkReport,
) -> Result<()> {
    let (bench, source) = (Workbench::new(settings)?, format!("head -c {bytes} /dev/zero"));
    let master = Process::spawn(
        &mut bench.shell("exec $KAON master --state-dir state --listen 0.0.0.0:7001 --http 127.0.0.1:0")?,
    );
    master.wait_for_log("are in");
    let mut access = kaon_runtime::Access::load(&bench.dir.path().join("state/agent.toml"))?;
    (access.masters, access.local_uid) = (vec![format!("{host}:7001")], None);
    access.save(&bench.dir.path().join("agent.toml"), "")?;
    let mut agent = Process::spawn(
        &mut bench.shell("exec $KAON agent --access agent.toml --state-dir agent --listen 127.0.0.1:0")?,
    );
    agent.wait_for_log(" joined ");
    bench.run("openssl req -x509 -newkey ed25519 -nodes -subj /CN=perf -keyout key -out cert 2>/dev/null; mkfifo idle")?;
    let bare = format!(
        "openssl s_server -quiet -naccept 1 -num_tickets 0 -accept 0.0.0.0:7002 -key key -cert cert <>idle 2>/dev/null | wc -c &
         until ss -ltn | grep -q :7002; do sleep 0.005; done
         {source} | openssl s_client -quiet -no_ign_eof -nocommands -connect {host}:7002 2>/dev/null; wait"
    );
    let subjects = vec![
        bench.subject(labels[0], format!("$KAON run --access state/access.toml -- {source} | wc -c"), bytes),
        bench.subject(labels[1], bare, bytes),
    ];
    let found = interleave(bench.rounds(), subjects, report);
    // An agent that is killed leaves its cgroups behind.
    agent.signal(rustix::process::Signal::TERM);
    agent.wait();
    let found = found?;
    report.ratio_target(
        &format!("{}: its rate / openssl's", labels[0]),
        found[1].1.ratio_to(&found[0].1),
        Bound::AtLeast(0.7),
    );
    Ok(())
}

pub fn files(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let (bench, mut cluster) = (Workbench::new(settings)?, Cluster::start(&settings.kaon, &[]));
    cluster.add_agent("a", &[]);
    bench
        .run("mkdir in && head -c 100000000 /dev/urandom | split -b 100000 -d -a 3 - in/ && ls in > names")?;
    let subject = |label, flags: &str| {
        let access = cluster.access();
        let script =
            format!("$KAON run --access {} --lines names {flags} -- cp in/{{}} out/{{}}", access.display());
        let bench = &bench;
        Subject::new(label, move || {
            bench.run("rm -rf out; mkdir out; sync")?;
            let took = time(|| bench.run(&script).map(drop))?;
            bench.run("diff -r in out").map(|_| vec![took])
        })
    };
    let subjects = vec![
        subject("--send and --return", "--send in/{} --return out/{}"),
        subject("a shared directory", ""),
    ];
    let found = interleave(bench.rounds(), subjects, report)?;
    report.ratio_target("sent / shared", found[0].1.ratio_to(&found[1].1), Bound::AtMost(1.5));
    Ok(())
}
