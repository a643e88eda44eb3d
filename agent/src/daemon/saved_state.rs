//! The file in which an agent hands its state to the binary that it executes next. It is in memory, and has no name.
//!
//! Its first line is text: `kaon-agent-state`, the version, and the numbers of the descriptors that go with it. The rest is
//! [`kaon_runtime::saved`].

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use kaon_runtime::saved::{self, DescriptorsToPass};
use rustix::fs::MemfdFlags;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// It has the process's id and the file's descriptor.
pub(super) const RELOAD_VARIABLE: &str = "KAON_RELOAD";
const MAGIC: &str = "kaon-agent-state";
/// The versions that this binary reads. It writes the last. A version also covers the messages between a shard and the
/// launchers that it inherits. See "Change what an agent keeps" in `CONTRIBUTING.md`.
const VERSIONS: RangeInclusive<u32> = 1..=1;

/// The state of an agent that is paused.
pub struct SavedState {
    bytes: Vec<u8>,
    descriptors: DescriptorsToPass,
}

impl SavedState {
    pub(super) fn new(state: &impl Serialize) -> io::Result<Self> {
        let encoded = saved::encode(state);
        let descriptors = DescriptorsToPass::take();
        let numbers: String = descriptors.numbers().iter().map(|number| format!(" {number}")).collect();
        let bytes = [format!("{MAGIC} {}{numbers}\n", VERSIONS.end()).as_bytes(), &encoded?].concat();
        Ok(Self { bytes, descriptors })
    }

    /// What a trial reads.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Executes the command in this process, and hands it the state. It returns only if that fails.
    pub fn exec(&self, command: &mut Command) -> io::Error {
        let prepare = || {
            let mut file = File::from(rustix::fs::memfd_create(MAGIC, MemfdFlags::empty())?);
            file.write_all(&self.bytes)?;
            self.descriptors.keep_across_exec().map(|()| file)
        };
        let error = match prepare() {
            Ok(file) => {
                command.env(RELOAD_VARIABLE, format!("{} {}", std::process::id(), file.as_raw_fd())).exec()
            }
            Err(error) => error,
        };
        #[allow(unsafe_code)]
        // SAFETY: it sets no handler. The standard library has given the signal its default action, for the exec.
        unsafe {
            libc::signal(libc::SIGPIPE, libc::SIG_IGN)
        };
        error
    }
}

/// Reads the state that this process has handed to itself, if it has. It does so once.
#[allow(unsafe_code)]
pub(super) fn inherit<T: DeserializeOwned>(
    restore: impl FnOnce(&mut T) -> io::Result<()>,
) -> io::Result<Option<T>> {
    static ONCE: std::sync::Once = std::sync::Once::new();
    let value = std::env::var(RELOAD_VARIABLE).unwrap_or_default();
    let mut number = None;
    ONCE.call_once(|| {
        number = value.strip_prefix(&format!("{} ", std::process::id())).and_then(|it| it.parse::<u32>().ok())
    });
    let Some(number) = number.and_then(|number| RawFd::try_from(number).ok()) else { return Ok(None) };
    // SAFETY: this process's earlier program left the descriptor open for this, and nothing else knows its number.
    let mut file = unsafe { File::from_raw_fd(number) };
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    let (descriptors, state) = split(&bytes)?;
    // SAFETY: the same holds for these.
    unsafe { saved::inherit(&descriptors) }?;
    let mut state = saved::decode(state)?;
    restore(&mut state)?;
    saved::close_unclaimed();
    Ok(Some(state))
}

/// Reads the state of another process, which keeps its descriptors.
pub(super) fn try_out<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    saved::begin_trial()?;
    saved::decode(split(bytes)?.1)
}

fn split(bytes: &[u8]) -> io::Result<(Vec<RawFd>, &[u8])> {
    let malformed = || io::Error::other("it is not an agent's state");
    let end = bytes.iter().position(|&byte| byte == b'\n').ok_or_else(malformed)?;
    let line = str::from_utf8(&bytes[..end]).ok().and_then(|line| line.strip_prefix(MAGIC));
    let mut words = line.ok_or_else(malformed)?.split_whitespace();
    let version: u32 = words.next().and_then(|word| word.parse().ok()).ok_or_else(malformed)?;
    if !VERSIONS.contains(&version) {
        let (oldest, newest) = VERSIONS.into_inner();
        return Err(io::Error::other(format!(
            "the state has version {version}, and this binary reads versions {oldest} to {newest}; drain the agent and \
             restart it"
        )));
    }
    let descriptors = words.map(str::parse).collect::<Result<_, _>>().map_err(|_| malformed())?;
    Ok((descriptors, &bytes[end + 1..]))
}
