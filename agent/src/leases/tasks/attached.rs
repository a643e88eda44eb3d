//! A lease for an attached job's tasks or a direct client's. Their output goes only as fast as the holder reads it. They
//! are killed when the holder's connection ends, unless they are [kept](super::kept) for a later master. No I/O.

use std::time::Instant;

use kaon_runtime::LinkError;
use kaon_schema::message::{HolderToAgent, LauncherToAgent};
use serde::{Deserialize, Serialize};

use super::check_inputs;
use crate::leases::effect::Forward;
use crate::leases::output::OutputFlow;

#[derive(Default, Serialize, Deserialize)]
pub(in crate::leases) struct TaskLease {
    pub output: OutputFlow,
}

impl TaskLease {
    pub fn on_holder_message(&mut self, message: &HolderToAgent) -> Result<Forward, LinkError> {
        match message {
            HolderToAgent::Tasks(batch) => check_inputs(batch)?,
            HolderToAgent::EndRun(_)
            | HolderToAgent::Piece(_)
            | HolderToAgent::PieceTaken(_)
            | HolderToAgent::WantExecutors(_) => {
                return Ok(Forward::Nowhere);
            }
            _ => {}
        }
        Ok(self.output.on_holder_message(message))
    }

    pub fn on_launcher_message(&mut self, message: &LauncherToAgent, frame: &[u8], now: Instant) -> Forward {
        self.output.on_launcher_message(message, frame, now)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use kaon_schema::message::{Kill, Reports, Task, Tasks, Window};
    use kaon_schema::{Report, limits};

    use super::*;

    fn full_window() -> LauncherToAgent {
        let report = Report { stdout: vec![0; limits::LEASE_WINDOW_BYTES as usize], ..Report::default() };
        Reports { reports: vec![report], ..Reports::default() }.into()
    }

    #[test]
    fn an_input_that_is_unfit_for_an_argument_never_reaches_the_launcher() {
        let send = |input: &[u8]| {
            let tasks = vec![Task { input: input.into(), ..Task::default() }];
            TaskLease::default().on_holder_message(&Tasks { tasks, ..Tasks::default() }.into()).ok()
        };
        assert_eq!(send(b"a"), Some(Forward::ToLauncher));
        assert_eq!(send(&vec![b'a'; limits::INPUT_BYTES + 1]), None);
    }

    #[test]
    fn a_holder_that_cancels_gets_its_spooled_reports_without_giving_credit() {
        let (mut lease, start) = (TaskLease::default(), Instant::now());
        assert_eq!(lease.on_launcher_message(&full_window(), b"first", start), Forward::ToHolder);
        let later = start + Duration::from_secs(2);
        lease.output.step(true, true, later);
        assert_eq!(lease.on_launcher_message(&full_window(), b"second", later), Forward::Nowhere);
        assert_eq!(lease.on_holder_message(&Window::default().into()).unwrap(), Forward::Nowhere);
        assert_eq!(lease.output.next_frame(later), None);
        assert_eq!(lease.on_holder_message(&Kill::default().into()).unwrap(), Forward::ToLauncher);
        assert_eq!(lease.output.next_frame(later).unwrap(), b"second");
    }
}
