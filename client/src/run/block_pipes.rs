//! Writes blocks straight to the stdin of tasks on this host, so that they pass through no other process.

use std::io;
use std::os::fd::OwnedFd;

use kaon_runtime::handover::DescriptorOffer;
use kaon_schema::Handover;
use kaon_schema::message::StreamCredit;
use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::watchlist::Watchlist;

/// The blocks of any further tasks are streamed.
const MAX_PIPES: u64 = 128;
/// All the pipes of an account other than root may hold only 64 MiB, so only the first few get this size.
const LARGE_PIPE_BYTES: usize = 1 << 20;
const MAX_LARGE_PIPES: usize = 16;

/// Takes the pipes that launchers give.
pub(super) struct BlockPipes {
    offer: DescriptorOffer,
    max_pipes: usize,
    watchlist: Watchlist,
    /// Those whose streams have not been opened yet, by lease and stream.
    given: FxHashMap<[u64; 2], [OwnedFd; 2]>,
    /// By index. Each stays until its task's result, since a new master opens its stream again.
    pub open: FxHashMap<u64, BlockPipe>,
}

/// The stdin of one start of a task.
pub(super) struct BlockPipe {
    /// Its lease and its stream.
    numbers: [u64; 2],
    /// Absent once all is written. Holding the read end spares this process a SIGPIPE when the task ends early.
    ends: Option<[OwnedFd; 2]>,
    watchlist: Watchlist,
    written: usize,
}

impl BlockPipes {
    pub fn new(watchlist: Watchlist) -> io::Result<(Self, Handover)> {
        let offer = DescriptorOffer::new()?;
        let handover = offer.handover();
        // Each has two descriptors, and together they get a quarter of what this process may open.
        let max_pipes = MAX_PIPES.min(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8) as usize;
        Ok((
            Self { offer, max_pipes, watchlist, given: FxHashMap::default(), open: FxHashMap::default() },
            handover,
        ))
    }

    /// Opens the pipe of the stream that this credit opens, if one was given. Whenever it has room again, the watchlist
    /// gives the task's index. `running` is the number of tasks that have a block.
    pub fn on_open(&mut self, credit: &StreamCredit, running: usize) {
        let numbers = [credit.lease.0, credit.stream];
        if self.open.get(&credit.index).is_some_and(|pipe| pipe.numbers == numbers) {
            return;
        }
        self.open.remove(&credit.index);
        let writing = self.open.values().filter(|pipe| pipe.ends.is_some()).count();
        while let Some(request) = self.offer.next_request() {
            if let Ok(ends) = request.given.try_into()
                && self.given.len() + writing < self.max_pipes
            {
                self.given.insert(request.numbers, ends);
            }
        }
        let Some([read_end, write_end]) = self.given.remove(&numbers) else { return };
        if running <= MAX_LARGE_PIPES {
            // If it stays smaller, the block takes more turns.
            let _ = rustix::pipe::fcntl_setpipe_size(&write_end, LARGE_PIPE_BYTES);
        }
        if self.watchlist.add_writer(&write_end, credit.index).is_ok() {
            let (ends, watchlist) = (Some([read_end, write_end]), self.watchlist.clone());
            self.open.insert(credit.index, BlockPipe { numbers, ends, watchlist, written: 0 });
        }
    }
}

impl BlockPipe {
    /// Writes what the pipe takes. Returns whether all has been written.
    pub fn write(&mut self, block: &[u8]) -> io::Result<bool> {
        while let Some([_, write_end]) = &self.ends {
            match rustix::io::write(write_end, &block[self.written..]) {
                Ok(count) => self.written += count,
                Err(Errno::AGAIN) => return Ok(false),
                Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            if self.written == block.len() {
                self.close();
            }
        }
        Ok(true)
    }

    fn close(&mut self) {
        if let Some([_, write_end]) = self.ends.take() {
            self.watchlist.remove(write_end);
        }
    }
}

impl Drop for BlockPipe {
    fn drop(&mut self) {
        self.close();
    }
}
