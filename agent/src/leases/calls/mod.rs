//! A lease whose tasks are calls. Its command is an executor, which the launcher starts and which then dials the shard.
//! Calls and answers pass between holder and executor without the launcher. Only `connections` has sockets.

mod connections;
mod pool;
mod rings;

use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::LinkError;
use kaon_schema::message::{
    Assign, ExecutorToAgent, Fetch, HolderToAgent, Kill, LauncherToAgent, Piece, PieceTaken, Resize,
};
use kaon_schema::{LeaseId, Outcome, limits};
use serde::{Deserialize, Serialize};

pub(super) use self::connections::ExecutorConnections;
use self::pool::ExecutorPool;
use super::effect::{Forward, dropped, unexpected};
use super::output::OutputFlow;

/// An executor, among all those of a shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ExecutorId {
    pub lease: LeaseId,
    pub number: u64,
}

#[derive(Serialize, Deserialize)]
pub(super) struct CallLease {
    pub pool: ExecutorPool,
    /// What the executors print.
    pub output: OutputFlow,
}

impl CallLease {
    /// Also returns the `Assign` for the launcher. That has no timeout, since the template's is for each call.
    pub fn new(mut assign: Assign, order: &Resize) -> (Self, Assign) {
        let template = Arc::make_mut(&mut assign.template);
        let asked = template.timeout_us.take();
        let timeout =
            order.account.as_ref().map_or(asked, |it| it.limit_timeout(asked)).map(Duration::from_micros);
        template.live = true;
        let mut pool = ExecutorPool::new(order.lease, order.claim, order.slots, timeout);
        pool.holder_takes_rings = assign.takes_rings;
        pool.is_actor = assign.is_actor;
        (Self { pool, output: OutputFlow::default() }, assign)
    }

    pub fn on_holder_message(&mut self, message: HolderToAgent, now: Instant) -> Result<Forward, LinkError> {
        let forward = self.output.on_holder_message(&message);
        match message {
            HolderToAgent::Tasks(calls) => {
                // A call's input may be any bytes, so only its length can be wrong.
                for call in calls.tasks.iter().filter(|call| call.input.len() > limits::INPUT_BYTES) {
                    kaon_schema::check_input(&call.input).map_err(dropped)?;
                }
                self.pool.on_calls(calls.tasks);
            }
            HolderToAgent::TakeBack(request) => self.pool.take_back(request.count),
            HolderToAgent::WantExecutors(wanted) => self.pool.on_executors_wanted(wanted.count),
            HolderToAgent::KillCall(call) => self.pool.kill_call(call.index, now),
            HolderToAgent::Nested(nested) => return Ok(Forward::ToCaller(nested.executor)),
            // A client that has the rings names an executor, as the launcher does. Any other names a call.
            HolderToAgent::Kill(Kill { index: Some(_), .. }) if self.pool.client_has_rings() => {
                return Ok(forward);
            }
            HolderToAgent::Kill(Kill { index: Some(_), .. }) | HolderToAgent::EndRun(_) => {}
            HolderToAgent::Kill(_) => {
                self.pool.give_back_all();
                return Ok(forward);
            }
            HolderToAgent::Piece(Piece { executor, .. })
            | HolderToAgent::PieceTaken(PieceTaken { executor, .. }) => {
                self.pool.on_piece_answered(executor, now);
                return Ok(Forward::ToExecutor(executor));
            }
            _ => return Ok(forward),
        }
        Ok(Forward::Nowhere)
    }

    /// Checks what an executor says. An error closes its connection.
    pub fn on_executor_message(
        &mut self,
        id: ExecutorId,
        message: ExecutorToAgent,
        now: Instant,
    ) -> Result<Forward, LinkError> {
        match message {
            ExecutorToAgent::Ready(ready) => {
                let readied = self.pool.on_ready(id.number, ready.takes_rings, now);
                readied.map_err(|error| dropped(format!("it can't be given calls: {error}")))?
            }
            ExecutorToAgent::Paused(_) => self.pool.on_paused(id.number),
            // The step that follows every message looks at the rings.
            ExecutorToAgent::Wake(_) => {}
            ExecutorToAgent::Partial(partial) if partial.lease == id.lease => return Ok(Forward::ToHolder),
            ExecutorToAgent::Retire(_) => self.pool.on_retiring(id.number),
            ExecutorToAgent::Returned(declined) => {
                self.pool.on_declined(id.number, &declined).map_err(dropped)?
            }
            ExecutorToAgent::Reports(answers) => {
                self.pool.on_answers(id.number, &answers, now).map_err(dropped)?;
                return Ok(Forward::ToHolder);
            }
            ExecutorToAgent::Fetch(Fetch { lease, executor, .. })
            | ExecutorToAgent::Piece(Piece { lease, executor, .. })
                if (lease, executor) == (id.lease, id.number) =>
            {
                self.pool.on_piece_awaited(id.number, now);
                return Ok(Forward::ToHolder);
            }
            other => return Err(unexpected(other)),
        }
        Ok(Forward::Nowhere)
    }

    /// To the launcher each executor is a task, so its reports are about executors and are not for the holder.
    pub fn on_launcher_message(
        &mut self,
        message: LauncherToAgent,
        frame: &[u8],
        is_stopping: bool,
        now: Instant,
    ) -> Forward {
        match message {
            LauncherToAgent::Reports(exits) => {
                for exit in exits.reports {
                    if is_stopping && exit.outcome == Outcome::Canceled {
                        // No call is blamed for this exit. The lease's own end returns them all.
                        self.pool.forget_executor(exit.index, now);
                    } else {
                        self.pool.on_ended(exit);
                    }
                }
            }
            LauncherToAgent::Returned(unstarted) => {
                for number in unstarted.indexes {
                    self.pool.forget_executor(number, now);
                }
            }
            other => return self.output.on_launcher_message(&other, frame, now),
        }
        Forward::Nowhere
    }
}

#[cfg(test)]
mod tests {
    use kaon_schema::message::{AgentToHolder, Ready, Reports, Task, Tasks};
    use kaon_schema::{Report, Template};

    use super::*;
    use crate::leases::effect::LeaseEffect;

    const EXECUTOR: ExecutorId = ExecutorId { lease: LeaseId(0), number: 0 };

    /// A lease whose one executor is running a call.
    fn busy_lease(now: Instant) -> CallLease {
        let (mut lease, _) = CallLease::new(Assign::default(), &Resize { slots: 1, ..Resize::default() });
        let calls = Tasks { tasks: vec![Task::default()], ..Tasks::default() };
        assert_eq!(lease.on_holder_message(calls.into(), now).unwrap(), Forward::Nowhere);
        lease.pool.step(now);
        lease.on_executor_message(EXECUTOR, Ready::default().into(), now).unwrap();
        lease.pool.step(now);
        lease.pool.effects.clear();
        lease
    }

    #[test]
    fn the_launcher_never_applies_a_calls_timeout_or_kill_to_an_executor() {
        let template = Arc::new(Template { timeout_us: Some(1), ..Template::default() });
        let (mut lease, assign) =
            CallLease::new(Assign { template, ..Assign::default() }, &Resize::default());
        assert_eq!(assign.template.timeout_us, None);
        let kill = Kill { index: Some(0), ..Kill::default() };
        assert_eq!(lease.on_holder_message(kill.into(), Instant::now()).unwrap(), Forward::Nowhere);
    }

    #[test]
    fn an_executor_fetches_pieces_only_in_its_own_name() {
        let now = Instant::now();
        let fetch = |executor| {
            busy_lease(now)
                .on_executor_message(EXECUTOR, Fetch { executor, ..Fetch::default() }.into(), now)
                .ok()
        };
        assert_eq!([fetch(0), fetch(1)], [Some(Forward::ToHolder), None]);
    }

    #[test]
    fn a_call_is_blamed_for_its_executors_exit_unless_the_agent_is_stopping() {
        for is_stopping in [false, true] {
            let now = Instant::now();
            let mut lease = busy_lease(now);
            let reports = vec![Report { outcome: Outcome::Canceled, ..Report::default() }];
            lease.on_launcher_message(
                Reports { reports, ..Reports::default() }.into(),
                &[],
                is_stopping,
                now,
            );
            lease.pool.on_disconnected(0, now);
            lease.pool.step(now);
            let is_report = |effect: &_| matches!(effect, LeaseEffect::ToHolder(AgentToHolder::Reports(_)));
            assert_eq!(lease.pool.effects.iter().any(is_report), !is_stopping);
        }
    }
}
