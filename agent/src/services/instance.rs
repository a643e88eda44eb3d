//! One instance over all its runs: when it is checked, when it counts as running, and when it starts again.

use std::time::{Duration, Instant};

use kaon_schema::message::{self, Health, InstanceState, RunCheck, Watch};
use kaon_schema::{Report, Supervision};

use super::sockets::FirstProcess;

/// With no checks, it is running once it has lasted this long.
const SETTLED: Duration = Duration::from_secs(1);
/// After a run this long, the backoff starts over.
const FORGIVEN: Duration = Duration::from_secs(60);
/// The longest wait for a check's first try, and between its tries until it has passed or its grace is over.
const FIRST_TRY: Duration = Duration::from_millis(100);
const EARLY_INTERVAL: Duration = Duration::from_millis(500);
const MESSAGE_CHARS: usize = 240;

struct Check {
    /// Absent while it is under way.
    due: Option<Instant>,
    has_passed: bool,
    failures: u32,
    /// Empty if its last try passed.
    failure: String,
}

enum Phase {
    /// The launcher has yet to spawn it.
    Launching,
    Up {
        since: Instant,
        checks: Vec<Check>,
    },
    /// It is being ended for its health, or on request.
    Failing,
    Resting {
        until: Instant,
    },
    Stopping,
}

/// What an instance needs now.
pub(super) enum Due {
    Launch(u32),
    Check(RunCheck),
}

pub(super) struct Instance {
    /// What the master is told.
    pub shown: message::Instance,
    /// Of its present run, or of its last.
    pub process: FirstProcess,
    phase: Phase,
    /// How many runs in a row have been short.
    short_runs: u32,
    /// Why the last run ended.
    last_end: String,
}

impl Instance {
    pub fn new(shown: message::Instance) -> Self {
        Self {
            shown,
            process: FirstProcess::default(),
            phase: Phase::Launching,
            short_runs: 0,
            last_end: String::new(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match &self.phase {
            Phase::Up { since, checks } if checks.is_empty() => {
                (self.shown.state == InstanceState::Starting).then(|| *since + SETTLED)
            }
            Phase::Up { checks, .. } => checks.iter().filter_map(|check| check.due).min(),
            Phase::Resting { until } => Some(*until),
            _ => None,
        }
    }

    pub fn on_deadline(&mut self, now: Instant) -> Option<Due> {
        let message::Instance { lease, index, restarts, .. } = self.shown;
        let attempt = self.shown.attempt();
        match &mut self.phase {
            Phase::Up { checks, .. } if checks.is_empty() => {
                (self.shown.state, self.shown.cant_start) = (InstanceState::Running, false);
                None
            }
            Phase::Up { checks, .. } => {
                let check =
                    checks.iter_mut().position(|check| check.due.take_if(|due| *due <= now).is_some())?;
                Some(Due::Check(RunCheck { lease, index, attempt, check: check as u32 }))
            }
            _ => {
                (self.phase, self.shown.restarts) = (Phase::Launching, restarts.saturating_add(1));
                (self.shown.state, self.shown.health) = (InstanceState::Starting, Health::Unknown);
                Some(Due::Launch(self.shown.attempt()))
            }
        }
    }

    pub fn on_started(&mut self, watch: &Watch, rules: &Supervision, now: Instant) {
        if let Phase::Launching = self.phase {
            let dues = rules
                .checks
                .iter()
                .map(|rule| Some(now + FIRST_TRY.min(Duration::from_micros(rule.interval_us))));
            let checks =
                dues.map(|due| Check { due, has_passed: false, failures: 0, failure: String::new() });
            self.phase = Phase::Up { since: now, checks: checks.collect() };
            self.process = FirstProcess { pid: watch.pid, uid: watch.uid };
            self.shown.ports.clone_from(&watch.ports);
        }
    }

    /// Returns whether it has to be killed.
    pub fn on_checked(&mut self, ran: &RunCheck, failure: String, rules: &Supervision, now: Instant) -> bool {
        let Phase::Up { since, checks } = &mut self.phase else { return false };
        let is_awaited = |check: &&mut Check| check.due.is_none() && ran.attempt == self.shown.attempt();
        let Some(check) = checks.get_mut(ran.check as usize).filter(is_awaited) else { return false };
        let rule = &rules.checks[ran.check as usize];
        check.has_passed |= failure.is_empty();
        let is_early = !check.has_passed && now < *since + Duration::from_micros(rule.grace_us);
        check.failures = if failure.is_empty() || is_early { 0 } else { check.failures + 1 };
        check.failure =
            if failure.is_empty() { failure } else { clipped(format!("its health check failed: {failure}")) };
        let interval = Duration::from_micros(rule.interval_us);
        check.due = Some(now + if is_early { interval.min(EARLY_INTERVAL) } else { interval });

        if check.failures >= rule.failures {
            self.shown.message = check.failure.clone();
            self.short_runs *= u32::from(now < *since + FORGIVEN);
            (self.phase, self.shown.state, self.shown.health) =
                (Phase::Failing, InstanceState::Backoff, Health::Unhealthy);
            return true;
        }
        if checks.iter().all(|check| check.has_passed) {
            (self.shown.state, self.shown.health, self.shown.cant_start) =
                (InstanceState::Running, Health::Healthy, false);
        }
        let mut failures = checks.iter().map(|check| &check.failure).filter(|failure| !failure.is_empty());
        self.shown.message.clone_from(failures.next().unwrap_or(&self.last_end));
        false
    }

    pub fn on_ended(&mut self, report: &Report, rules: &Supervision, now: Instant) {
        self.shown.ports.clear();
        match self.phase {
            Phase::Stopping => {
                self.shown.state = InstanceState::Stopped;
                return;
            }
            Phase::Resting { .. } => return,
            Phase::Failing => {}
            Phase::Launching | Phase::Up { .. } => {
                (self.shown.message, self.shown.health) = (clipped(report.sentence()), Health::Unknown);
                self.short_runs *= u32::from(Duration::from_micros(report.run_us) < FORGIVEN);
            }
        }
        self.last_end.clone_from(&self.shown.message);
        (self.shown.state, self.shown.cant_start) =
            (InstanceState::Backoff, report.outcome.is_launch_failure());
        let longest_us = rules.longest_backoff_us.max(rules.backoff_us);
        let factor = rules.backoff_permille.map_or(2.0, |it| f64::from(it) / 1000.0);
        let pause_us =
            ((rules.backoff_us as f64 * factor.powf(self.short_runs.into())) as u64).min(longest_us);
        self.short_runs = self.short_runs.saturating_add(1);
        self.phase = Phase::Resting { until: now + Duration::from_micros(pause_us) };
    }

    /// Returns whether it has to be killed.
    pub fn end_run(&mut self, attempt: u32) -> bool {
        let runs =
            matches!(self.phase, Phase::Launching | Phase::Up { .. }) && attempt == self.shown.attempt();
        if runs {
            (self.phase, self.short_runs) = (Phase::Failing, 0);
            (self.shown.state, self.shown.health) = (InstanceState::Backoff, Health::Unknown);
            self.shown.message = "it was killed on request".into();
        }
        runs
    }

    /// Returns whether it has to be killed.
    pub fn stop(&mut self) -> bool {
        let was = std::mem::replace(&mut self.phase, Phase::Stopping);
        let is_resting = matches!(was, Phase::Resting { .. });
        self.shown.state = if is_resting { InstanceState::Stopped } else { InstanceState::Stopping };
        matches!(was, Phase::Launching | Phase::Up { .. })
    }
}

fn clipped(message: String) -> String {
    format!("{message:.MESSAGE_CHARS$}")
}
