//! Keeps a launcher running for each shard, and clears up after one that dies.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use kaon_launcher as launcher;
use kaon_launcher::orphans::Orphans;
use kaon_runtime::cores::CpuList;
use kaon_runtime::{Link, NewConnection, Sender};

use crate::mailbox::AgentEvent;

const RESTART_PAUSE: Duration = Duration::from_millis(100);

/// It has a thread for each launcher.
pub(crate) struct LauncherSupervisor {
    setup: String,
    /// The cpus of launchers, and so of tasks. Absent where they get the agent's own.
    cpus: Option<CpuList>,
    /// The file whose locks say which devices are taken. Each launcher gets it as its stdout.
    device_locks: OwnedFd,
    orphans: Mutex<Orphans>,
    pub stopping: AtomicBool,
}

impl LauncherSupervisor {
    pub fn new(setup: &launcher::Setup, cpus: Option<CpuList>) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            setup: toml::to_string(setup).map_err(io::Error::other)?,
            cpus,
            device_locks: launcher::new_device_locks()?,
            orphans: Mutex::new(Orphans::adopt()?),
            stopping: AtomicBool::new(false),
        }))
    }

    /// Starts the thread for one shard's launcher. It ends with the launcher, once the agent is stopping.
    pub fn spawn(self: Arc<Self>, mut shard: Sender<AgentEvent>) -> io::Result<JoinHandle<()>> {
        kaon_runtime::spawn_pinned("supervisor".into(), None, move || {
            let cpus = self.cpus.clone().or_else(|| CpuList::allowed().ok());
            while !self.stopping.load(Ordering::Acquire) {
                // A launcher that was killed has not given back the cores that its tasks had to themselves.
                if let Some(Err(error)) = cpus.as_ref().map(CpuList::confine) {
                    tracing::warn!(%error, "tasks may run on the agent's own cores");
                }
                let ended = self.start().and_then(|(mut child, link)| {
                    shard.send_blocking(AgentEvent::Launcher(NewConnection::new(link)));
                    child.wait()
                });
                self.orphans.lock().unwrap_or_else(PoisonError::into_inner).clear();
                match ended {
                    _ if self.stopping.load(Ordering::Acquire) => return,
                    Ok(status) => tracing::error!("a launcher ended with {status}, and is started again"),
                    Err(error) => tracing::error!(%error, "can't start a launcher"),
                }
                std::thread::sleep(RESTART_PAUSE);
            }
        })
    }

    fn start(&self) -> io::Result<(Child, Link)> {
        let (ours, theirs) = UnixStream::pair()?;
        // This path is the running program even after an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("kaon")
            .arg(launcher::SUBCOMMAND)
            .env(launcher::SETUP_VARIABLE, &self.setup)
            .current_dir("/");
        let child = command.stdin(OwnedFd::from(theirs)).stdout(self.device_locks.try_clone()?).spawn()?;
        Ok((child, Link::local(ours, "the launcher")))
    }
}
