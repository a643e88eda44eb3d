use std::time::Duration;

use kaon_schema::message::{Health, RunCheck};
use kaon_schema::{HealthCheck, Template};
use proptest::prelude::*;

use super::*;

const LEASE: LeaseId = LeaseId(1);
const SECOND: Duration = Duration::from_secs(1);

/// A supervisor of instance 0, and what it has asked for.
struct Rig {
    supervisor: Supervisor,
    now: Instant,
    shown: message::Instance,
    /// The attempt that the launcher has, and whether that was told to end.
    launched: Option<(u32, bool)>,
    check: Option<RunCheck>,
}

impl Rig {
    fn new(checks: usize) -> Self {
        let check = HealthCheck {
            kind: CheckKind::Command,
            interval_us: 1_000_000,
            grace_us: 10_000_000,
            failures: 2,
            ..HealthCheck::default()
        };
        let (checks, backoff_us, longest_backoff_us) = (vec![check; checks], 1_000_000, 5_000_000);
        let service = Some(Supervision { checks, backoff_us, longest_backoff_us, ..Supervision::default() });
        let template = Arc::new(Template { service, ..Template::default() });
        let mut supervisor = Supervisor::default();
        supervisor.open(Assign { lease: LEASE, template, ..Assign::default() }, ClaimId(1));
        supervisor.on_tasks(Tasks { lease: LEASE, tasks: vec![Task::default()], ..Tasks::default() }, 1);
        let mut rig =
            Self { supervisor, now: Instant::now(), shown: Default::default(), launched: None, check: None };
        rig.pass(Duration::ZERO);
        rig
    }

    fn pass(&mut self, time: Duration) {
        self.now += time;
        self.supervisor.step(self.now);
        for action in std::mem::take(&mut self.supervisor.actions) {
            match action {
                Action::Launcher(Message::Tasks(it)) => {
                    assert_eq!(self.launched.replace((it.tasks[0].attempt, false)), None, "it runs twice");
                    self.supervisor.on_started(&Watch { lease: LEASE, ..Watch::default() }, self.now);
                }
                Action::Launcher(Message::Kill(_)) => self.launched.as_mut().expect("it runs").1 = true,
                Action::Launcher(Message::RunCheck(check)) => self.check = Some(check),
                Action::Master(Message::Instances(mut it)) => self.shown = it.instances.remove(0),
                _ => {}
            }
        }
    }

    fn end(&mut self, ran: Duration) {
        if self.launched.take().is_some() {
            let report = Report { exit_code: Some(3), run_us: ran.as_micros() as u64, ..Report::default() };
            self.supervisor
                .on_reports(Reports { lease: LEASE, reports: vec![report], ..Reports::default() }, self.now);
            self.pass(Duration::ZERO);
        }
    }

    fn answer(&mut self, failure: &str) {
        if let Some(check) = self.check.take() {
            self.supervisor.on_checked(Checked { check, failure: failure.into() }, self.now);
            self.pass(Duration::ZERO);
        }
    }

    fn seconds_until_launch(&mut self) -> u32 {
        (1..).find(|_| (self.pass(SECOND), self.launched.is_some()).1).unwrap()
    }
}

#[test]
fn the_backoff_doubles_up_to_its_ceiling_and_starts_over_after_a_long_run() {
    let mut rig = Rig::new(0);
    let pauses = [0, 0, 0, 0, 0, 60, 0].map(|ran| (rig.end(ran * SECOND), rig.seconds_until_launch()).1);
    assert_eq!(pauses, [1, 2, 4, 5, 5, 1, 2]);
    assert_eq!((rig.shown.restarts, rig.launched), (7, Some((8, false))));
}

#[test]
fn failures_count_only_after_the_grace_or_a_pass_and_only_in_a_row() {
    let mut rig = Rig::new(1);
    for failure in ["no", "no", "no", "", "no", "", "no"] {
        rig.pass(SECOND);
        rig.answer(failure);
        assert_eq!(rig.launched, Some((1, false)));
    }
    assert_eq!((rig.shown.state, rig.shown.health), (InstanceState::Running, Health::Healthy));
    rig.pass(SECOND);
    rig.answer("no");
    assert_eq!((rig.launched, rig.shown.health), (Some((1, true)), Health::Unhealthy));
    rig.end(SECOND);
    assert_eq!(rig.shown.message, "its health check failed: no");
}

#[test]
fn an_instance_beyond_the_leases_slots_is_returned() {
    let mut rig = Rig::new(0);
    let tasks = vec![Task { index: 1, ..Task::default() }];
    rig.supervisor.on_tasks(Tasks { lease: LEASE, tasks, ..Tasks::default() }, 1);
    assert!(
        matches!(&rig.supervisor.actions[..], [Action::Master(Message::Returned(it))] if it.indexes == [1])
    );
}

#[test]
fn a_run_is_ended_on_request_only_by_its_own_attempt() {
    let mut rig = Rig::new(0);
    let end = |rig: &mut Rig| {
        rig.supervisor.end_run(&EndRun { lease: LEASE, index: 0, attempt: 1 });
        rig.pass(Duration::ZERO);
    };
    end(&mut rig);
    assert_eq!(rig.launched, Some((1, true)));
    rig.end(SECOND);
    rig.pass(SECOND);
    end(&mut rig);
    assert_eq!((rig.launched, &*rig.shown.message), (Some((2, false)), "it was killed on request"));
}

proptest! {
    #[test]
    fn an_instance_never_runs_twice_and_a_stop_is_final(
        checks in 0..3usize,
        steps in prop::collection::vec(0..5u8, 0..60),
    ) {
        let mut rig = Rig::new(checks);
        for step in steps {
            match step {
                0 => rig.end(SECOND),
                1 => rig.answer(""),
                2 => rig.answer("no"),
                _ => rig.pass(4 * SECOND),
            }
        }
        rig.supervisor.stop(LEASE, None);
        rig.pass(600 * SECOND);
        prop_assert!(rig.launched.is_none_or(|(_, is_ending)| is_ending));
        rig.end(SECOND);
        rig.pass(600 * SECOND);
        prop_assert_eq!((rig.launched, rig.shown.state), (None, InstanceState::Stopped));
        prop_assert_eq!((rig.supervisor.slots_needed(LEASE), rig.supervisor.deadlines.len()), (0, 0));
    }
}
