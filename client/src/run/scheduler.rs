//! Hides from a run whether the master schedules its tasks, or this process does so directly.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{Lend, Submit};
use kaon_schema::{JobId, Message};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::direct::{DirectHolder, FIRST_CLAIM};
use crate::{Client, Error};

pub(crate) struct RunScheduler<'a> {
    master: &'a mut Link,
    holder: Option<Box<DirectHolder>>,
    /// `Some` inside a task: whether that has lent its cpus to the run.
    is_lending: Option<bool>,
}

impl<'a> RunScheduler<'a> {
    pub fn start(client: &'a mut Client, submit: Submit, is_direct: bool) -> Result<(JobId, Self), Error> {
        let submit = client.with_files(submit);
        let is_lending = client.is_nested().then_some(false);
        let (connector, master) = (&client.connector, &mut client.link);
        if is_direct {
            let holder = DirectHolder::open(master, submit, connector.clone(), String::new())?;
            return Ok((holder.job(), Self { master, holder: Some(Box::new(holder)), is_lending }));
        }
        master.send(submit);
        loop {
            // Anything else is about a run that was dropped.
            if let Message::Accepted(accepted) = master.receive(None)? {
                return Ok((accepted.job, Self { master, holder: None, is_lending }));
            }
        }
    }

    pub fn send(&mut self, message: impl Into<Message>) {
        match &mut self.holder {
            Some(holder) => holder.send(FIRST_CLAIM, message.into(), Instant::now()),
            None => self.master.send(message),
        }
    }

    /// Lets the run borrow the cpus of the task that this process is part of. Returns whether that is new.
    pub fn borrow_cpus(&mut self) -> bool {
        if self.is_lending != Some(false) {
            return false;
        }
        self.is_lending = Some(true);
        self.master.send(Lend { slots: 1, ..Lend::default() });
        true
    }

    /// Writes what can be written now. Returns whether more may be sent, without piling up here.
    pub fn has_room(&mut self) -> bool {
        // A direct run's streams are bounded by their agents' credit.
        self.holder.is_some() || !self.master.flush()
    }

    pub fn pop(&mut self) -> Result<Option<Message>, LinkError> {
        match &mut self.holder {
            Some(holder) => Ok(holder.next_message()),
            None => self.master.pop(),
        }
    }

    /// Sleeps until there may be a message, or `also` is readable. Returns whether it is.
    pub fn wait(
        &mut self,
        also: Option<BorrowedFd<'_>>,
        deadline: Option<Instant>,
    ) -> Result<bool, LinkError> {
        let Some(holder) = &mut self.holder else {
            return match self.master.wait(also, deadline) {
                Err(LinkError::Silent) => Ok(false),
                other => other,
            };
        };
        let now = Instant::now();
        let due = holder.step(self.master, now);
        if !holder.events.is_empty() {
            return Ok(false);
        }
        let left = deadline.map_or(due, |deadline| deadline.min(due)).saturating_duration_since(now);
        let mut fds = [holder.as_fd(), also.unwrap_or(holder.as_fd())]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = poll(&mut fds, Timespec::try_from(left).ok().as_ref());
        let also_ready = also.is_some() && !fds[1].revents().is_empty();
        let now = Instant::now();
        holder.on_ready(&holder.poller().wait(Duration::ZERO), self.master, now)?;
        holder.step(self.master, now);
        Ok(also_ready)
    }
}

impl Drop for RunScheduler<'_> {
    fn drop(&mut self) {
        if let Some(holder) = &mut self.holder {
            holder.close(self.master);
        }
        if self.is_lending == Some(true) {
            self.master.send(Lend::default());
        }
        self.master.flush();
    }
}
