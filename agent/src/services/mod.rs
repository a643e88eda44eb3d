//! Keeps the instances of services running, with or without a master. No I/O: [`logs`] and [`prober`] are threads.
//!
//! The master starts an instance as it would a task, and stops it with a `Kill`. Between the two, the supervisor
//! hears all that the launcher says of it, and tells the master only where it stands.

mod instance;
pub(crate) mod logs;
pub(crate) mod prober;
mod sockets;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use kaon_schema::message::{
    self, Assign, Checked, EndRun, InstanceState, Instances, Kill, Output, Reports, Returned, Task, Tasks,
    Watch,
};
use kaon_schema::{CheckKind, ClaimId, LeaseId, Message, Outcome, Report, Stream, Supervision};

use self::instance::{Due, Instance};
use self::logs::{Chore, Log};
use self::prober::Probe;

const INSTANCES_PER_FRAME: usize = 512;

/// A lease and an index.
type Key = (LeaseId, u64);

/// What a supervisor needs done.
#[derive(Debug)]
pub(crate) enum Action {
    Launcher(Message),
    Master(Message),
    Log(Chore),
    Probe(Probe),
    /// The lease has one instance fewer.
    Shrunk(LeaseId),
}

struct Lease {
    assign: Assign,
    claim: ClaimId,
    supervision: Supervision,
    instances: u32,
    /// Whether an instance couldn't start since the launcher last looked for the image.
    must_reassign: bool,
}

#[derive(Default)]
pub(crate) struct Supervisor {
    leases: BTreeMap<LeaseId, Lease>,
    instances: BTreeMap<Key, Instance>,
    deadlines: BTreeSet<(Instant, Key)>,
    /// What the master has yet to hear.
    news: BTreeMap<Key, message::Instance>,
    next_sweep: Option<Instant>,
    pub actions: Vec<Action>,
}

impl Supervisor {
    pub fn serves(&self, lease: LeaseId) -> bool {
        self.leases.contains_key(&lease)
    }

    /// An instance keeps its slot between two runs, and in a lease that was recalled.
    pub fn slots_needed(&self, lease: LeaseId) -> u32 {
        self.leases.get(&lease).map_or(0, |lease| lease.instances)
    }

    /// A lease has one version of one service for all its life.
    pub fn open(&mut self, mut assign: Assign, claim: ClaimId) {
        let Some(supervision) = assign.template.service.clone().filter(|_| !self.serves(assign.lease)) else {
            return;
        };
        Arc::make_mut(&mut assign.template).live = true;
        self.leases
            .insert(assign.lease, Lease { assign, claim, supervision, instances: 0, must_reassign: true });
    }

    /// Forgets a lease whose tasks are gone.
    pub fn close(&mut self, lease: LeaseId) {
        if self.leases.remove(&lease).is_some() {
            self.instances.retain(|key, _| key.0 != lease);
            self.deadlines.retain(|(_, key)| key.0 != lease);
        }
    }

    /// Starts instances, as far as the lease has `slots` for them.
    pub fn on_tasks(&mut self, Tasks { lease: id, claim, tasks }: Tasks, slots: u32) {
        let mut indexes = Vec::new();
        for Task { index, .. } in tasks {
            let has_room = |lease: &&mut Lease| lease.instances < slots;
            match self.leases.get_mut(&id).filter(has_room) {
                _ if self.instances.contains_key(&(id, index)) => {}
                Some(lease) => {
                    lease.instances += 1;
                    let (service, version) = (lease.assign.job, lease.supervision.version);
                    let fixed_ports = lease.supervision.fixed_ports();
                    let shown = message::Instance {
                        service,
                        version,
                        lease: id,
                        index,
                        fixed_ports,
                        ..Default::default()
                    };
                    self.instances.insert((id, index), Instance::new(shown));
                    self.launch((id, index), 1);
                }
                None => indexes.push(index),
            }
        }
        self.actions.extend(
            (!indexes.is_empty()).then(|| Action::Master(Returned { lease: id, claim, indexes }.into())),
        );
    }

    /// Stops one instance for good, or all of a lease's.
    pub fn stop(&mut self, lease: LeaseId, index: Option<u64>) {
        let range = (lease, index.unwrap_or(0))..=(lease, index.unwrap_or(u64::MAX));
        for key in Vec::from_iter(self.instances.range(range).map(|(&key, _)| key)) {
            if self.change(key, |instance, _| instance.stop()) == Some(true) {
                self.kill(key);
            }
        }
    }

    pub fn end_run(&mut self, &EndRun { lease, index, attempt }: &EndRun) {
        if self.change((lease, index), |instance, _| instance.end_run(attempt)) == Some(true) {
            self.kill((lease, index));
        }
    }

    pub fn on_started(&mut self, watch: &Watch, now: Instant) {
        self.change((watch.lease, watch.index), |instance, rules| instance.on_started(watch, rules, now));
    }

    pub fn on_checked(&mut self, Checked { check, failure }: Checked, now: Instant) {
        let key = (check.lease, check.index);
        if self.change(key, |instance, rules| instance.on_checked(&check, failure, rules, now)) == Some(true)
        {
            self.kill(key);
        }
    }

    pub fn on_output(&mut self, Output { lease, chunk, .. }: Output) {
        self.log((lease, chunk.index), chunk.stream, chunk.window_bytes(), chunk.bytes);
    }

    pub fn on_reports(&mut self, Reports { lease, reports, .. }: Reports, now: Instant) {
        for mut report in reports {
            let key = (lease, report.index);
            for (stream, bytes) in
                [(Stream::Stdout, &mut report.stdout), (Stream::Stderr, &mut report.stderr)]
            {
                self.log(key, stream, bytes.len() as u64, std::mem::take(bytes));
            }
            self.leases.entry(lease).and_modify(|it| it.must_reassign |= report.outcome.is_launch_failure());
            self.change(key, |instance, rules| instance.on_ended(&report, rules, now));
        }
    }

    /// For instances that were stopped while they waited for their image.
    pub fn on_returned(&mut self, Returned { lease, indexes, .. }: &Returned, now: Instant) {
        let report = |&index| Report { index, outcome: Outcome::Canceled, ..Report::default() };
        self.on_reports(
            Reports { lease: *lease, reports: indexes.iter().map(report).collect(), ..Reports::default() },
            now,
        );
    }

    /// Has the next step tell of every instance.
    pub fn on_new_master(&mut self) {
        self.news = self.instances.iter().map(|(&key, instance)| (key, instance.shown.clone())).collect();
    }

    /// Does what is due, and says when more will be.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(_, key)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            match self.change(key, |instance, _| instance.on_deadline(now)).flatten() {
                Some(Due::Launch(attempt)) => self.launch(key, attempt),
                Some(Due::Check(check)) => {
                    let rule = &self.leases[&key.0].supervision.checks[check.check as usize];
                    self.actions.push(match rule.kind {
                        CheckKind::Command => Action::Launcher(check.into()),
                        _ => Action::Probe(Probe::new(check, rule, &self.instances[&key])),
                    });
                }
                None => {}
            }
        }
        if !self.news.is_empty() {
            let news = Vec::from_iter(std::mem::take(&mut self.news).into_values());
            let frames = news.chunks(INSTANCES_PER_FRAME).map(|it| Instances { instances: it.to_vec() });
            self.actions.extend(frames.map(|frame| Action::Master(frame.into())));
        }
        if !self.instances.is_empty() && self.next_sweep.is_none_or(|due| due <= now) {
            self.next_sweep = Some(now + logs::SWEEP_INTERVAL);
            let present = self.instances.values().map(|it| (it.shown.service, it.shown.index));
            self.actions.push(Action::Log(Chore::Sweep(present.collect())));
        }
        let next_sweep = self.next_sweep.filter(|_| !self.instances.is_empty());
        self.deadlines.first().map(|&(due, _)| due).into_iter().chain(next_sweep).min()
    }

    fn launch(&mut self, (id, index): Key, attempt: u32) {
        let Some(lease) = self.leases.get_mut(&id) else { return };
        if std::mem::take(&mut lease.must_reassign) {
            self.actions.push(Action::Launcher(lease.assign.clone().into()));
        }
        let tasks = vec![Task { index, attempt, input: Vec::new() }];
        self.actions.push(Action::Launcher(Tasks { lease: id, claim: lease.claim, tasks }.into()));
    }

    fn kill(&mut self, (lease, index): Key) {
        self.actions.push(Action::Launcher(Kill { lease, gently: true, index: Some(index) }.into()));
    }

    fn log(&mut self, (lease, index): Key, stream: Stream, credit: u64, bytes: Vec<u8>) {
        if let Some(service) = self.leases.get(&lease).map(|it| it.assign.job).filter(|_| credit > 0) {
            self.actions.push(Action::Log(Chore::Append {
                log: Log { service, index, stream },
                bytes,
                lease,
                credit,
            }));
        }
    }

    /// Changes an instance, and keeps the deadlines, the news and its lease true.
    fn change<T>(&mut self, key: Key, change: impl FnOnce(&mut Instance, &Supervision) -> T) -> Option<T> {
        let (instance, lease) = self.instances.get_mut(&key).zip(self.leases.get_mut(&key.0))?;
        instance.deadline().inspect(|&due| _ = self.deadlines.remove(&(due, key)));
        let before = instance.shown.clone();
        let result = change(instance, &lease.supervision);
        self.deadlines.extend(instance.deadline().map(|due| (due, key)));
        if instance.shown != before {
            self.news.insert(key, instance.shown.clone());
        }
        if instance.shown.state == InstanceState::Stopped {
            self.instances.remove(&key);
            lease.instances -= 1;
            self.actions.push(Action::Shrunk(key.0));
        }
        Some(result)
    }
}
