//! What really ran, and the promises that can be checked against it.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use kaon_schema::{
    LeaseId, MilliCpus, MilliItems, Named, Outcome, Policy, Range, Report, Resources, Template,
};

pub const ENDLESS_US: u64 = u64::MAX >> 8;

/// What a client's first step has added to the client's number.
pub const FIRST_STEP: usize = 13;

/// Who runs a job's dispatcher, and for what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum JobKind {
    /// The master, for a job that outlives its client.
    Detached,
    /// The master, for as long as the client lives.
    Attached,
    /// The client, for commands.
    Direct,
    /// The client, for calls to executors.
    Pool,
}

/// What one client's job is like.
#[derive(Clone, Debug)]
pub struct JobPlan {
    pub kind: JobKind,
    pub has_inputs: bool,
    pub indexes: Range,
    pub policy: Policy,
    pub longest_task_us: u64,
    /// One attempt in this many fails.
    pub failing: u64,
    /// Makes it the second step of a graph, and says whether it follows the first by index. Both are alike.
    pub by_index: Option<bool>,
}

impl JobPlan {
    pub fn new(rng: &mut Rng) -> Self {
        let kind = match rng.u8(..8) {
            0 | 4 => JobKind::Attached,
            1 | 2 => JobKind::Direct,
            3 => JobKind::Pool,
            _ => JobKind::Detached,
        };
        let is_detached = kind == JobKind::Detached;
        let at_most_once = kind != JobKind::Pool && rng.u8(..4) == 0;
        let has_inputs = kind == JobKind::Pool || (kind != JobKind::Direct && rng.bool());
        let (first, step) = if has_inputs { (0, 1) } else { (rng.u64(..9), rng.u64(1..4)) };
        let needs = Resources {
            named: gpus(MilliItems([0, 0, 0, 0, 250, 600, 1000][rng.usize(..7)])),
            ..Resources::new(MilliCpus([500, 1000, 1000, 2000][rng.usize(..4)]), 0)
        };
        let (max_failures, max_running) =
            ((rng.u8(..6) == 0).then(|| rng.u64(1..4)), (rng.u8(..4) == 0).then(|| rng.u32(1..4)));
        let policy = Policy {
            needs,
            retries: if at_most_once { 0 } else { rng.u32(..3) },
            max_failures,
            max_running,
            at_most_once,
            priority: rng.i32(0..2),
            ..Policy::default()
        };
        let (longest_task_us, failing) =
            ([5000, 200_000, 2_000_000][rng.usize(..3)], [3, 10, u64::MAX][rng.usize(..3)]);
        let longest_task_us = if !is_detached && rng.u8(..3) == 0 { ENDLESS_US } else { longest_task_us };
        Self {
            kind,
            has_inputs,
            indexes: Range { first, step, count: rng.u64(..25) },
            policy,
            longest_task_us,
            failing,
            by_index: (is_detached && rng.u8(..3) == 0).then(|| rng.bool()),
        }
    }

    pub fn is_detached(&self) -> bool {
        self.kind == JobKind::Detached
    }

    /// Only a kill ends its tasks.
    pub fn is_endless(&self) -> bool {
        self.longest_task_us == ENDLESS_US
    }

    pub fn input(&self, index: u64) -> Vec<u8> {
        if self.has_inputs { format!("input {index}").into() } else { Vec::new() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskAttempt {
    pub client: usize,
    pub index: u64,
    pub number: u32,
}

impl TaskAttempt {
    /// What it writes at its start, and at its end.
    pub fn output(self) -> [Vec<u8>; 2] {
        [
            if self.index.is_multiple_of(3) { format!("{self:?} begins;").into() } else { Vec::new() },
            format!("{self:?} ends").into(),
        ]
    }

    fn rng(self) -> Rng {
        Rng::with_seed((self.client as u64) << 40 | self.index << 20 | u64::from(self.number))
    }
}

#[derive(Default)]
pub struct JobTruth {
    /// How often a retry of the whole job has been asked for.
    pub rounds: usize,
    pub may_be_canceled: bool,
    /// For an attached job: whether it has met more than a restart of the master, such as the loss of its connection.
    pub is_disturbed: bool,
    running: u32,
}

pub struct Truth {
    pub plans: Vec<JobPlan>,
    /// By client, and then for each first step.
    pub jobs: [JobTruth; 2 * FIRST_STEP],
    /// Whether the faults are the master's alone, and agents' retirements, which may cost no task anything.
    pub is_gentle: bool,
    /// Whether the faults have stopped.
    pub is_calm: bool,
    /// Until then, the master may not have stored that some agent has joined. A later master doesn't wait for that one.
    pub has_unstored_agent_until: Duration,
    /// How many instances of the service run.
    pub instances: u32,
    /// Whether the service was changed, or an agent has retired.
    pub may_stop_instances: bool,
    /// How many attempts have started, by `JobKind`, then how many instances, and then how many processes on borrowed cpus.
    pub starts: [u32; 6],
    /// What the tasks of each lease that a launcher has would find in `KAON_LEASE`.
    pub lease_tokens: BTreeMap<LeaseId, String>,
    /// Each attempt that started, and whether it exited by itself.
    attempts: BTreeMap<TaskAttempt, bool>,
}

impl Truth {
    pub fn new(is_gentle: bool) -> Self {
        Self {
            plans: Vec::new(),
            jobs: Default::default(),
            is_gentle,
            is_calm: false,
            has_unstored_agent_until: Duration::ZERO,
            instances: 0,
            starts: [0; 6],
            lease_tokens: BTreeMap::new(),
            may_stop_instances: false,
            attempts: BTreeMap::new(),
        }
    }

    /// Gives the job's client its number.
    pub fn add(&mut self, plan: JobPlan) -> usize {
        self.plans.push(plan);

        self.plans.len() - 1
    }

    pub fn disturb_attached_jobs(&mut self) {
        for (plan, job) in self.plans.iter().zip(&mut self.jobs) {
            job.is_disturbed |= plan.kind == JobKind::Attached;
        }
    }

    pub fn running(&self) -> u32 {
        self.instances + self.jobs.iter().map(|job| job.running).sum::<u32>()
    }

    /// Returns what it writes at once, and how long it runs.
    pub fn on_started(&mut self, attempt: TaskAttempt, input: &[u8]) -> (Vec<u8>, Duration) {
        assert!(self.may_start(attempt), "{attempt:?} started before what it depends on had succeeded");
        let (plan, job) = (&self.plans[attempt.client % FIRST_STEP], &mut self.jobs[attempt.client]);
        let earlier = Vec::from_iter(
            self.attempts
                .range(TaskAttempt { number: 0, ..attempt }..=TaskAttempt { number: u32::MAX, ..attempt }),
        );
        assert_eq!(input, plan.input(attempt.index), "{attempt:?} got another's input");
        let is_gentle = self.is_gentle && !job.is_disturbed;
        // Nobody knows of an attempt that was lost together with the master.
        let may_repeat = plan.kind == JobKind::Attached && !is_gentle;
        assert!(may_repeat || !self.attempts.contains_key(&attempt), "{attempt:?} started twice");
        assert!(
            !plan.policy.at_most_once || earlier.len() <= job.rounds,
            "{attempt:?} was to run at most once"
        );
        job.running += 1;
        self.starts[plan.kind as usize] += 1;
        if is_gentle {
            let most = (job.rounds + 1) * (plan.policy.retries as usize + 1);
            let has_succeeded =
                !job.may_be_canceled && earlier.iter().any(|&(&it, &exited)| exited && !fails(plan, it));
            assert!(earlier.len() < most && !has_succeeded, "a restart of the master repeated {attempt:?}");
            assert!(
                plan.policy.max_running.is_none_or(|most| job.running <= most),
                "{attempt:?} is one too many at once"
            );
        }
        self.attempts.entry(attempt).or_insert(false);
        let [first_words, _] = attempt.output();
        (first_words, run_time(plan, attempt))
    }

    pub fn on_exited(&mut self, attempt: TaskAttempt) -> Report {
        self.jobs[attempt.client].running -= 1;
        self.attempts.insert(attempt, true);
        let ([first_words, stdout], plan) = (attempt.output(), &self.plans[attempt.client % FIRST_STEP]);
        let (exit_code, run_us) =
            (Some(fails(plan, attempt).into()), run_time(plan, attempt).as_micros() as u64);
        Report {
            index: attempt.index,
            attempt: attempt.number,
            exit_code,
            run_us,
            stdout,
            stdout_offset: first_words.len() as u64,
            ..Report::default()
        }
    }

    pub fn on_killed(&mut self, attempt: TaskAttempt) {
        let job = &mut self.jobs[attempt.client];
        job.running -= 1;
        let is_masters =
            matches!(self.plans[attempt.client % FIRST_STEP].kind, JobKind::Detached | JobKind::Attached);
        let is_protected = self.is_gentle && is_masters && !job.may_be_canceled && !job.is_disturbed;
        assert!(!is_protected, "a restart of the master killed {attempt:?}");
    }

    /// For a call that may start again as the same attempt, because its executor died before it had answered.
    pub fn forget(&mut self, attempt: TaskAttempt) {
        self.attempts.remove(&attempt);
    }

    pub fn on_instance_started(&mut self) {
        self.instances += 1;
        self.starts[4] += 1;
    }

    pub fn on_instance_killed(&mut self) {
        self.instances -= 1;
        assert!(!self.is_gentle || self.may_stop_instances, "a restart of the master killed an instance");
    }

    /// Whether all that a task depends on has really succeeded.
    fn may_start(&self, TaskAttempt { client, index, .. }: TaskAttempt) -> bool {
        let Some(plan) = self.plans.get(client) else { return true };
        let has_succeeded = |index| {
            let attempt = |number| TaskAttempt { client: client + FIRST_STEP, index, number };
            self.attempts
                .range(attempt(0)..=attempt(u32::MAX))
                .any(|(&it, &exited)| exited && !fails(plan, it))
        };
        match plan.by_index {
            None => true,
            Some(true) => has_succeeded(index),
            Some(false) => plan.indexes.into_iter().all(has_succeeded),
        }
    }

    /// Checks a result that a client was given.
    pub fn check(&self, client: usize, report: &Report) {
        let (plan, job, attempt) = (
            &self.plans[client],
            &self.jobs[client],
            TaskAttempt { client, index: report.index, number: report.attempt },
        );
        let is_true = match report.outcome {
            Outcome::Exited => {
                self.attempts.get(&attempt) == Some(&true)
                    && report.exit_code == Some(fails(plan, attempt).into())
            }
            Outcome::Lost => {
                (!self.is_gentle || job.is_disturbed) && (plan.policy.at_most_once || report.attempt > 3)
            }
            Outcome::Crashed => !self.is_gentle && plan.kind == JobKind::Pool,
            Outcome::Canceled => job.may_be_canceled,
            Outcome::Skipped => plan.policy.max_failures.is_some(),
            // A result that is true may have been lost, and the next attempt may have failed.
            Outcome::Blocked => {
                plan.by_index.is_some()
                    && (!self.is_gentle || job.may_be_canceled || !self.may_start(attempt))
            }
            _ => false,
        };
        assert!(is_true, "client {client} got an untrue result: {report:?}");
    }
}

pub fn gpus(amount: MilliItems) -> Named {
    Named::new([("gpu".parse().expect("it is a name"), amount)]).expect("it is one kind")
}

/// The program of a client's job, which tells a launcher whose it is.
pub fn letter(client: usize) -> String {
    char::from(b'a' + client as u8).into()
}

pub fn client_of(template: &Template) -> usize {
    usize::from(template.argv[0].text[0] - b'a')
}

fn fails(plan: &JobPlan, attempt: TaskAttempt) -> bool {
    attempt.rng().u64(..plan.failing) == 0
}

fn run_time(plan: &JobPlan, attempt: TaskAttempt) -> Duration {
    Duration::from_micros(attempt.rng().fork().u64(plan.longest_task_us / 2..=plan.longest_task_us))
}
