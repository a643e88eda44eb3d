//! What `kaon master` and `kaon agent` share: their common flags, and the life of a daemon process, from its start to
//! the signal that stops it.

pub mod agent_process;
pub mod config_file;
pub mod etcd;
mod logging;
pub mod signal_mask;
pub mod successor;
mod terminal;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_runtime::cores::{CpuList, Topology};
use kaon_runtime::port_of;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing::Level;
use tracing_appender::non_blocking::WorkerGuard;

use self::logging::LogFormat;
use crate::failure::{Failure, status};
use crate::flags::values;

#[derive(Bpaf)]
pub struct DaemonFlags {
    /// A TOML file with these flags' names as keys; a flag overrides its key
    #[bpaf(long, argument("FILE"))]
    pub config: Option<PathBuf>,
    /// Where to keep state [default: $XDG_STATE_HOME/kaon, else /var/lib/kaon for root and ~/.local/state/kaon for others]
    #[bpaf(long, argument("DIR"))]
    state_dir: Option<PathBuf>,
    /// Serve plain HTTP instead of TLS, even on an address other than loopback
    #[bpaf(long)]
    pub http_insecure: bool,
    /// The number of shards (event loop threads) [default: depends on the number of cores]
    #[bpaf(long, argument::<String>("N"), parse(values::shards), optional)]
    pub shards: Option<usize>,
    /// The cpus to pin the daemon's own threads to, such as 0-3,8
    #[bpaf(long, argument("LIST"))]
    pub cores: Option<CpuList>,
    /// The log level: error, warn, info or debug [default: info]
    #[bpaf(long, argument("LEVEL"), fallback(Level::INFO))]
    log_level: Level,
    /// The log format: text, or json for one object per line [default: text]
    #[bpaf(long, argument("FORMAT"), fallback(LogFormat::Text))]
    log_format: LogFormat,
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

impl DaemonFlags {
    pub fn state_dir(&self) -> Result<PathBuf, Failure> {
        let dir = self.state_dir.clone().or_else(kaon_runtime::state::default_dir);
        dir.ok_or_else(|| Failure::usage("this account has no home directory").hint("give --state-dir"))
    }
}

/// A running daemon. Dropping it flushes the log.
pub struct Daemon {
    pub signals: Signals,
    pub topology: Topology,
    _log: WorkerGuard,
}

impl Daemon {
    /// Call before any thread starts.
    pub fn begin(flags: &DaemonFlags) -> Result<Self, Failure> {
        kaon_runtime::prepare_process();
        kaon_agent::launcher::check_threads().map_err(Failure::cluster)?;
        let log = logging::start(flags.log_level, flags.log_format);
        let signals = Signals::new([SIGINT, SIGTERM]).map_err(Failure::cluster)?;
        Ok(Self { signals, topology: Topology::detect().map_err(Failure::cluster)?, _log: log })
    }

    /// Reports that the daemon is ready. Then waits for SIGINT or SIGTERM, or until the handle of `signals` is closed.
    pub fn wait(&mut self) {
        self.say_ready();
        self.signals.forever().next();
        say_stopping();
    }

    /// Reports that the daemon is ready, for a caller that doesn't [`wait`](Self::wait).
    pub fn say_ready(&self) {
        notify("READY=1");
    }

    /// Whether a signal to stop has come since the last call. It doesn't block.
    pub fn is_stopping(&mut self) -> bool {
        let is_stopping = self.signals.pending().next().is_some();
        if is_stopping {
            say_stopping();
        }
        is_stopping
    }

    /// Executes the same command again in this process, with one more environment variable. Every thread and
    /// connection ends.
    pub fn reexec(mut self, variable: &str, value: &str) -> Result<u8, Failure> {
        if self.is_stopping() {
            return Ok(status::SUCCESS);
        }
        drop(self._log);
        // If the binary was replaced on disk, the one that is running is found only through /proc.
        let program =
            std::env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
        let mut words = std::env::args_os();
        let error = std::process::Command::new(program)
            .arg0(words.next().unwrap_or_default())
            .args(words)
            .env(variable, value)
            .exec();
        Err(Failure::cluster(format!("can't restart this process: {error}")))
    }
}

fn say_stopping() {
    tracing::info!("stopping");
    notify("STOPPING=1");
}

/// Sends a state to systemd, if it started this process. The `sd-notify` crate doesn't support abstract sockets.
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
