//! Reads a descriptor without consuming it, and consumes only what it is told to.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use kaon_schema::limits;
use rustix::buffer::spare_capacity;
use rustix::fs::{FileType, SeekFrom};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use rustix::pipe::{self, PipeFlags, SpliceFlags};

/// The size that a pipe gets once its task turns out to read much. No more than a pipe holds can be on its way.
const LARGE_PIPE_BYTES: usize = 1 << 20;

/// What a source has at an offset.
pub(super) enum Peeked {
    Bytes(Vec<u8>),
    NothingYet,
    End,
}

pub(super) struct PeekableStdin {
    descriptor: OwnedFd,
    kind: StdinKind,
    /// How much has been taken out of a pipe or a socket.
    taken: u64,
    /// Those bytes, until they are too many.
    kept: Vec<u8>,
}

enum StdinKind {
    /// Offsets count from `start`, where the file stood at first.
    Seekable {
        start: u64,
    },
    Pipe(Option<Tee>),
    Socket,
}

/// A pipe of our own, into which `tee` copies the start of the source.
struct Tee {
    read_end: OwnedFd,
    write_end: OwnedFd,
    null: File,
}

impl PeekableStdin {
    pub fn new(descriptor: OwnedFd) -> io::Result<Self> {
        let kind = match FileType::from_raw_mode(rustix::fs::fstat(&descriptor)?.st_mode) {
            FileType::Fifo => StdinKind::Pipe(None),
            FileType::Socket => StdinKind::Socket,
            _ => StdinKind::Seekable { start: rustix::fs::tell(&descriptor)? },
        };
        Ok(Self { descriptor, kind, taken: 0, kept: Vec::new() })
    }

    pub fn is_seekable(&self) -> bool {
        matches!(self.kind, StdinKind::Seekable { .. })
    }

    /// The same file from its start, with a position of its own, which an earlier attempt that still runs can't move.
    pub fn reopen(&self) -> io::Result<OwnedFd> {
        let StdinKind::Seekable { start } = self.kind else { return self.descriptor.try_clone() };
        let path = format!("/proc/self/fd/{}", self.descriptor.as_raw_fd());
        let file = File::open(path).map(OwnedFd::from).or_else(|_| self.descriptor.try_clone())?;
        rustix::fs::seek(&file, SeekFrom::Start(start))?;
        Ok(file)
    }

    /// Up to `most` bytes from `offset`. It never waits for a writer.
    pub fn peek(&mut self, offset: u64, most: usize) -> io::Result<Peeked> {
        let mut bytes = Vec::new();
        let Some(skipped) = offset.checked_sub(self.taken) else {
            let kept = self.kept.get(offset as usize..).filter(|kept| !kept.is_empty());
            let kept = kept.ok_or_else(|| io::Error::other("an earlier attempt has read it"))?;
            return Ok(Peeked::Bytes(kept[..most.min(kept.len())].to_vec()));
        };
        let (source, skipped) = (self.descriptor.as_fd(), skipped as usize);
        let seen = match &mut self.kind {
            StdinKind::Seekable { start } => {
                bytes.resize(most, 0);
                let count = rustix::io::pread(source, &mut bytes, *start + offset)?;
                bytes.truncate(count);
                Ok(count)
            }
            StdinKind::Pipe(Some(tee)) => tee.peek(source, skipped, most, &mut bytes),
            StdinKind::Pipe(tee) => tee.insert(Tee::new()?).peek(source, skipped, most, &mut bytes),
            StdinKind::Socket => {
                bytes.resize(skipped + most, 0);
                let seen = rustix::net::recv(source, &mut bytes, RecvFlags::PEEK | RecvFlags::DONTWAIT);
                bytes.truncate(seen.map_or(0, |(count, _)| count));
                bytes.drain(..skipped.min(bytes.len()));
                seen.map(|(count, _)| count)
            }
        };
        match seen {
            Ok(0) => Ok(Peeked::End),
            Ok(_) if !bytes.is_empty() => Ok(Peeked::Bytes(bytes)),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR) => Ok(Peeked::NothingYet),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Leaves the descriptor as a reader of this many bytes would have.
    pub fn consume_up_to(&mut self, offset: u64) -> io::Result<()> {
        if let StdinKind::Seekable { start } = self.kind {
            rustix::fs::seek(&self.descriptor, SeekFrom::Start(start + offset))?;
            return Ok(());
        }
        if (self.taken + 1..=offset).contains(&limits::STREAM_FIRST_BYTES) {
            let _ = pipe::fcntl_setpipe_size(&self.descriptor, LARGE_PIPE_BYTES);
        }
        while self.taken < offset {
            // A read would wait if another process had taken the bytes.
            let wanted = (offset - self.taken).min(rustix::io::ioctl_fionread(&self.descriptor)?) as usize;
            if wanted == 0 {
                return Err(io::Error::other("another process reads it too"));
            }
            let before = self.kept.len();
            self.kept.resize(before + wanted, 0);
            let count = rustix::io::read(&self.descriptor, &mut self.kept[before..])?;
            self.taken += count as u64;
            self.kept.truncate(if offset > limits::STDIN_REPLAY_BYTES { 0 } else { before + count });
        }
        Ok(())
    }
}

impl AsFd for PeekableStdin {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Tee {
    fn new() -> io::Result<Self> {
        let (read_end, write_end) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // If it stays smaller, less of the source is seen at a time.
        let _ = pipe::fcntl_setpipe_size(&read_end, LARGE_PIPE_BYTES);
        Ok(Self { read_end, write_end, null: File::options().write(true).open("/dev/null")? })
    }

    /// Puts what follows the first `skipped` bytes in `bytes`, and returns how many it saw in all.
    fn peek(
        &self,
        source: BorrowedFd<'_>,
        skipped: usize,
        most: usize,
        bytes: &mut Vec<u8>,
    ) -> Result<usize, Errno> {
        let seen = pipe::tee(source, &self.write_end, skipped + most, SpliceFlags::NONBLOCK)?;
        let mut to_skip = skipped.min(seen);
        bytes.reserve_exact(seen - to_skip);
        while to_skip > 0 {
            to_skip -= pipe::splice(&self.read_end, None, &self.null, None, to_skip, SpliceFlags::NONBLOCK)?;
        }
        while skipped + bytes.len() < seen {
            rustix::io::read(&self.read_end, spare_capacity(bytes))?;
        }
        Ok(seen)
    }
}
