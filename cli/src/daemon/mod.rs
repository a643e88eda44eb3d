//! What `kaon master` and `kaon agent` share: flags, logging, and waiting for the end.

pub mod config_file;
pub mod etcd;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use bpaf::Bpaf;
use kaon_runtime::cores::{CpuList, Topology};
use kaon_runtime::port_of;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::{Level, Metadata};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{FilterExt, Targets, dynamic_filter_fn};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

use crate::failure::{Failure, status};
use crate::flags::values;

#[derive(Bpaf)]
pub struct Common {
    /// A TOML file whose keys are these flags' names; a flag overrides its key
    #[bpaf(long, argument("FILE"))]
    pub config: Option<PathBuf>,
    /// Where to keep state [default: $XDG_STATE_HOME/kaon, else /var/lib/kaon for root and ~/.local/state/kaon for others]
    #[bpaf(long, argument("DIR"))]
    state_dir: Option<PathBuf>,
    /// Serve plain HTTP on an address other than loopback, and not TLS
    #[bpaf(long)]
    pub http_insecure: bool,
    /// How many shards to run [default: by the number of cores]
    #[bpaf(long, argument::<String>("N"), parse(values::shards), optional)]
    pub shards: Option<usize>,
    /// The cpus to pin its own threads to, such as 0-3,8
    #[bpaf(long, argument("LIST"))]
    pub cores: Option<CpuList>,
    /// The least that is logged: error, warn, info or debug [default: info]
    #[bpaf(long, argument("LEVEL"), fallback(Level::INFO))]
    log_level: Level,
    /// text, or json for an object on each line [default: text]
    #[bpaf(long("log-format"), argument::<String>("FORM"), parse(is_json), fallback(false))]
    logs_json: bool,
}

fn is_json(form: String) -> Result<bool, &'static str> {
    if form == "json" || form == "text" { Ok(form == "json") } else { Err("give text or json") }
}

/// The value of `--listen` or `--http`.
pub fn address(text: String) -> Result<String, &'static str> {
    port_of(&text).map(|_| text).ok_or("give HOST:PORT, such as 0.0.0.0:7070, or [::]:7070 with IPv6")
}

/// The value of `--advertise`, which may lack its port.
pub fn advertised_address(text: String) -> Result<String, &'static str> {
    let whole = &kaon_runtime::advertised(([0; 4], 1).into(), Some(&text))[0];
    let is_wildcard = whole.parse::<std::net::SocketAddr>().is_ok_and(|it| it.ip().is_unspecified());
    let valid = port_of(whole).filter(|&port| port > 0 && !is_wildcard).map(|_| text);
    valid.ok_or("give the HOST or HOST:PORT that other hosts dial, such as node-1 or [fd00::1]:7070")
}

impl Common {
    pub fn state_dir(&self) -> Result<PathBuf, Failure> {
        let dir = self.state_dir.clone().or_else(kaon_runtime::state::default_dir);
        dir.ok_or_else(|| Failure::usage("this account has no home directory").hint("give --state-dir"))
    }
}

/// A process that has become a daemon. Its last log lines are written when this is dropped.
pub struct Daemon {
    pub signals: Signals,
    pub topology: Topology,
    _log: WorkerGuard,
}

impl Daemon {
    /// Call before any thread starts.
    pub fn begin(common: &Common) -> Result<Self, Failure> {
        kaon_runtime::prepare_process();
        kaon_agent::launcher::check_threads().map_err(Failure::cluster)?;
        // A shard must not wait for whoever reads the log. Lines beyond this many unwritten ones are dropped.
        let (writer, log) =
            NonBlockingBuilder::default().buffered_lines_limit(4096).finish(std::io::stderr());
        // A library's own lines could hold what it was given to send.
        let own = Targets::new().with_target("kaon", common.log_level);
        let lines = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
        let lines = if common.logs_json { lines.json().flatten_event(true).boxed() } else { lines.boxed() };
        tracing_subscriber::registry()
            .with(lines.with_filter(own.and(dynamic_filter_fn(not_too_often()))))
            .init();
        let signals = Signals::new([SIGINT, SIGTERM]).map_err(Failure::cluster)?;
        Ok(Self { signals, topology: Topology::detect().map_err(Failure::cluster)?, _log: log })
    }

    /// Call once it serves. Waits for SIGINT or SIGTERM, or until the handle of `signals` is closed.
    pub fn wait(&mut self, mut on_other_signal: impl FnMut()) {
        self.say_ready();
        for signal in self.signals.forever() {
            if [SIGINT, SIGTERM].contains(&signal) {
                break;
            }
            on_other_signal();
        }
        say_stopping();
    }

    /// For one that doesn't [wait](Self::wait), as is the next.
    pub fn say_ready(&self) {
        notify("READY=1");
    }

    /// It says so once.
    pub fn is_stopping(&mut self) -> bool {
        self.signals.pending().next().inspect(|_| say_stopping()).is_some()
    }

    /// Replaces the process by the same command, under the same id and with one more variable. Every thread and connection ends.
    pub fn start_anew(mut self, variable: &str, value: &str) -> Result<u8, Failure> {
        if self.is_stopping() {
            return Ok(status::SUCCESS);
        }
        drop(self._log);
        // The file may have been replaced by a newer one, which is then not what was started.
        let program =
            std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
        let mut words = std::env::args_os();
        let error = std::process::Command::new(program)
            .arg0(words.next().unwrap_or_default())
            .args(words)
            .env(variable, value)
            .exec();
        Err(Failure::cluster(format!("can't start anew: {error}")))
    }
}

/// Lets about ten lines a second through of those about a dropped peer, which may dial again with no pause.
fn not_too_often<S>() -> impl Fn(&Metadata<'_>, &Context<'_, S>) -> bool {
    const COST_MS: u64 = 100;
    const BURST_MS: u64 = 100 * COST_MS;
    let (began, spent_ms) = (Instant::now(), AtomicU64::new(0));
    move |line, _| {
        let spend = |spent: u64| {
            let now = began.elapsed().as_millis() as u64;
            (spent < now + BURST_MS).then(|| spent.max(now) + COST_MS)
        };
        line.fields().field("peer").is_none()
            || spent_ms.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }
}

fn say_stopping() {
    tracing::info!("stopping");
    notify("STOPPING=1");
}

/// Tells the service manager, if one started this process. The `sd-notify` crate knows no abstract socket.
fn notify(state: &str) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name),
        _ => SocketAddr::from_pathname(&name),
    };
    if let Err(error) = address.and_then(|it| UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &it)) {
        tracing::warn!(%error, "can't reach the service manager at NOTIFY_SOCKET");
    }
}
