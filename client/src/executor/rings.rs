//! An executor's end of its rings: waiting for a call, and waking whoever waits for its answer.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use kaon_calls::AnswerKind;
use kaon_runtime::shm::{CalleeEnd, monotonic_ns, wake_socket};
use kaon_runtime::{LinkError, PollCost, SpinWait};
use kaon_schema::message::Wake;
use rustix::thread::sched_getcpu;

use super::agent_link::{AgentLink, GivenRings};

/// How often a busy executor reads its socket between two calls, to hear of a recall.
const CHECK_INTERVAL_NS: u64 = 1_000_000;

pub(super) struct CallSource {
    pub end: CalleeEnd,
    client: Option<OwnedFd>,
    pub is_timed: bool,
    spin_wait: SpinWait,
    /// The last reading of the clock. One call's end serves as the start of the next.
    pub now_ns: u64,
    checked_at_ns: u64,
    /// The item that runs, and since when.
    running: (u32, u64),
}

impl CallSource {
    pub fn new(GivenRings { memory, client, is_timed, .. }: GivenRings) -> Self {
        let (end, now_ns) = (CalleeEnd::new(memory), monotonic_ns());
        Self {
            end,
            client,
            is_timed,
            spin_wait: SpinWait::default(),
            now_ns,
            checked_at_ns: now_ns,
            running: (0, 0),
        }
    }

    /// Waits for a call, and starts it. Returns its index, and puts its envelope in `input`.
    pub fn next(
        &mut self,
        agent: &mut AgentLink,
        input: &mut Vec<u8>,
        mut before_sleep: impl FnMut(),
    ) -> Result<u64, LinkError> {
        // The program may have done anything since its last answer, and that counts against no timeout.
        let mut must_read_clock = self.is_timed;
        loop {
            if self.now_ns - self.checked_at_ns >= CHECK_INTERVAL_NS {
                self.checked_at_ns = self.now_ns;
                self.end.set_cpu(sched_getcpu());
                agent.check()?;
            }
            if agent.must_pause {
                agent.pause()?;
            } else if let Some(index) =
                self.end.claim(input).map_err(|_| LinkError::Dropped("its ring is corrupt".into()))?
            {
                if must_read_clock {
                    self.now_ns = monotonic_ns();
                }
                self.set_running(0);
                return Ok(index);
            } else if !self.spin_wait.spin(Duration::MAX, PollCost::Memory, || self.end.can_claim()) {
                before_sleep();
                self.sleep(agent)?;
            }
            must_read_clock = true;
        }
    }

    pub fn set_running(&mut self, item: u32) {
        self.running = (item, self.now_ns);
        self.end.set_running(item, self.now_ns);
    }

    /// Stops the running call's clock while it waits for the client, which may be stopped or far away.
    pub fn untimed<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let ((item, since_ns), stopped_at_ns) = (self.running, monotonic_ns());
        self.end.set_running(item, 0);
        let outcome = wait();
        self.running.1 = since_ns + (monotonic_ns() - stopped_at_ns);
        self.end.set_running(item, self.running.1);
        outcome
    }

    pub fn answer(&mut self, agent: &mut AgentLink, kind: AnswerKind, started_ns: u64, bytes: &[u8]) {
        self.now_ns = monotonic_ns();
        if self.end.answer(kind as u8, self.now_ns - started_ns, bytes) {
            match &self.client {
                Some(client) => wake_socket::wake(client),
                None => agent.send(Wake {}),
            }
        }
    }

    fn sleep(&mut self, agent: &mut AgentLink) -> Result<(), LinkError> {
        if self.end.park()
            && agent.sleep(self.client.as_ref().map(AsFd::as_fd))?
            && !self.client.as_ref().is_some_and(wake_socket::acknowledge)
        {
            // The client has gone, and the agent is about to end this process.
            self.client = None;
        }
        self.end.unpark();
        self.end.set_cpu(sched_getcpu());
        self.spin_wait.on_woken();
        self.now_ns = monotonic_ns();
        self.checked_at_ns = self.now_ns;
        Ok(())
    }
}
