//! A client with one job that the master schedules: attached, detached, or a graph.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use kaon_dispatch::{RunRecord, SentInputs};
use kaon_schema::message::{
    AskJob, Control, Cursor, Denial, Denied, Dependency, Detach, Input, Inputs, JobInfo, JobOutput, JobState,
    ListAgents, ListJobs, ReadOutput, ReadResults, Record, Submit, Verb,
};
use kaon_schema::{JobId, Message, Outcome, Report, STORE_SHARD, TaskState, Template, Word};

use crate::net::{Net, SimNode};
use crate::script::{ScriptLink, ScriptedClient};
use crate::truth::{FIRST_STEP, JobPlan, JobTruth, TaskAttempt, Truth, letter};

/// That many tries take longer than any master stays away.
const MOST_REFUSALS: u32 = 100;

pub fn start(plan: JobPlan, only_watches: bool, truth: &Rc<RefCell<Truth>>, net: &mut Net) -> ScriptedClient {
    let number = truth.borrow_mut().add(plan.clone());
    let shard = if plan.is_detached() { STORE_SHARD } else { net.rng.u32(..) };
    let truth = truth.clone();
    let script = |link| JobScript { number, plan, only_watches, link, truth, seen: BTreeMap::new() }.run();
    ScriptedClient::start(SimNode::Client(number), shard, script, net)
}

struct JobScript {
    number: usize,
    plan: JobPlan,
    /// Whether it neither cancels nor retries its job.
    only_watches: bool,
    link: ScriptLink,
    truth: Rc<RefCell<Truth>>,
    /// The results that it has been shown, which may never change or vanish.
    seen: BTreeMap<u64, Report>,
}

impl JobScript {
    async fn run(mut self) {
        if !self.plan.is_detached() {
            return self.run_attached().await;
        }
        let job = loop {
            match self.submit().await {
                Some(job) => break job,
                None => self.link.pause(300).await,
            }
        };
        let Message::JobList(steps) = self.link.ask(ListJobs { graph: job, ..ListJobs::default() }).await
        else {
            panic!("no list")
        };
        assert_eq!(
            steps.jobs.len(),
            2 * usize::from(self.plan.by_index.is_some()),
            "a graph was stored in part"
        );
        let mut round = 0;
        loop {
            let state = self.follow(job, steps.jobs.last().map_or(job, |step| step.job)).await;
            // There is nothing to retry of a graph that has succeeded.
            if self.only_watches
                || self.link.rng.u8(..3) > 0
                || (self.plan.by_index.is_some() && state == JobState::Succeeded)
            {
                break;
            }
            self.seen.retain(|_, report| report.succeeded());
            self.note(|job| job.rounds += 1);
            self.control(Control { job, verb: Verb::Retry, round, ..Control::default() }).await;
            round += 1;
        }
        let Message::JobList(list) = self.link.ask(ListJobs::default()).await else { panic!("no list") };
        let own = Vec::from_iter(
            list.jobs.iter().filter(|info| info.name == self.name()).map(|info| (info.job, info.round)),
        );
        assert_eq!(own, [(job, round)], "what was sent again took effect twice");
        assert!(list.jobs.iter().all(|info| !info.name.is_empty()), "an attached job was stored");
        let forget = Control { job, verb: Verb::Forget, ..Control::default() };
        while !matches!(
            self.link.exchange(forget.clone().into()).await,
            Some(Message::Denied(Denied { kind: Denial::NotFound, .. }))
        ) {
            self.link.pause(300).await;
        }
    }

    async fn run_attached(&mut self) {
        let submit = Submit { run_key: 1 + self.number as u64, ..self.description(self.number) };
        // A real client has a connection before it has a job.
        while self.link.exchange(ListAgents::default().into()).await.is_none() {
            self.link.pause(300).await;
        }
        let mut record = RunRecord::new(&submit, self.link.epoch());
        let leaves_after = if self.link.rng.u8(..4) == 0 { self.link.rng.usize(..5) } else { usize::MAX };
        // Its tasks end only when it leaves: at once, or after a number of masters.
        let masters = if self.plan.is_endless() { self.link.rng.usize(..3) } else { usize::MAX };
        let mut outputs = BTreeMap::<_, Vec<u8>>::new();
        let (mut request, mut has_sent_inputs, mut refusals) = (submit, false, 0);
        for accepted_by in 0.. {
            let is_resumed = request.resumption.is_some();
            let mut answer = self.link.exchange(request.into()).await;
            while matches!(answer, Some(Message::Agents(_))) {
                answer = self.link.receive().await;
            }
            let job = match answer {
                Some(Message::Accepted(accepted)) => {
                    record.on_accepted(accepted.job);
                    Some(accepted.job)
                }
                Some(other) => panic!("an attached job got {other:?}"),
                None => None,
            };
            // A master that has seen the job's connection break refuses to resume it.
            refusals = if job.is_some() { 0 } else { refusals + 1 };
            if refusals > MOST_REFUSALS && self.truth.borrow().jobs[self.number].is_disturbed {
                return;
            }
            if let Some(job) = job {
                let input_of = |index| Input { bytes: self.plan.input(index), ..Input::default() };
                let inputs = SentInputs {
                    count: if has_sent_inputs { self.plan.indexes.count } else { 0 },
                    has_ended: has_sent_inputs,
                    input_of: &input_of,
                };
                if is_resumed {
                    let requests = record.unfinished_tasks(self.plan.has_inputs.then_some(inputs));
                    requests.into_iter().for_each(|request| self.link.send(request));
                }
                if self.plan.has_inputs && !has_sent_inputs {
                    self.link.send(Inputs {
                        job,
                        inputs: self.plan.indexes.map(input_of).collect(),
                        last: true,
                    });
                    has_sent_inputs = true;
                }
                if self.plan.is_endless() && (accepted_by >= masters || self.truth.borrow().is_calm) {
                    self.link.pause(5000).await;
                    break;
                }
                while self.seen.len() < leaves_after {
                    let message = match self.plan.is_endless() {
                        true => self.link.receive_within(20_000).await,
                        false => Some(self.link.receive().await),
                    };
                    match message {
                        None => return self.note(|job| job.is_disturbed = true),
                        Some(None) => break,
                        Some(Some(Message::JobEnd(end))) => {
                            return assert_eq!(end.issued, self.seen.len() as u64, "a task has no result");
                        }
                        Some(Some(message)) => self.on_run_message(message, &mut record, &mut outputs),
                    }
                }
                if self.seen.len() >= leaves_after {
                    break;
                }
            }
            self.link.pause(300).await;
            self.link.move_to_store_shard();
            request = record.resume(None);
        }
        self.note(|job| job.is_disturbed = true);
    }

    fn on_run_message(
        &mut self,
        message: Message,
        record: &mut RunRecord,
        outputs: &mut BTreeMap<(u64, u32), Vec<u8>>,
    ) {
        match message {
            Message::Results(results) => {
                for report in results.reports {
                    record.on_result(&report);
                    self.truth.borrow().check(self.number, &report);
                    if report.outcome == Outcome::Exited {
                        let attempt =
                            TaskAttempt { client: self.number, index: report.index, number: report.attempt };
                        let first_words = outputs.remove(&(report.index, report.attempt)).unwrap_or_default();
                        assert_eq!(
                            [first_words, report.stdout.clone()],
                            attempt.output(),
                            "output is lost or repeated"
                        );
                    }
                    assert!(self.seen.insert(report.index, report).is_none(), "a task has two results");
                }
            }
            Message::JobOutput(JobOutput { chunk, .. }) if record.on_output(&chunk) => {
                outputs.entry((chunk.index, chunk.attempt)).or_default().extend(chunk.bytes)
            }
            Message::Checkpoint(checkpoint) => {
                if let Some(answer) = record.on_checkpoint(checkpoint) {
                    self.link.send(answer);
                }
            }
            _ => {}
        }
    }

    async fn submit(&mut self) -> Option<JobId> {
        let mut answer = Message::from(kaon_schema::message::Staged {});
        for number in self.plan.by_index.map(|_| self.number + FIRST_STEP).into_iter().chain([self.number]) {
            let inputs = Vec::from_iter(
                self.plan.indexes.map(|index| Input { bytes: self.plan.input(index), ..Input::default() }),
            );
            let batches = inputs.chunks(10).map(|batch| (batch.to_vec(), false)).chain([(Vec::new(), true)]);
            let batches = batches
                .filter(|_| self.plan.has_inputs)
                .map(|(inputs, last)| Inputs { job: JobId(0), inputs, last }.into());
            for request in Vec::from_iter([self.description(number).into()].into_iter().chain(batches)) {
                if matches!(answer, Message::Staged(_)) {
                    answer = self.link.exchange(request).await?;
                }
            }
        }
        match answer {
            Message::Accepted(accepted) => Some(accepted.job),
            // The store failed, or the connection is a new one.
            Message::Denied(Denied { kind: Denial::Store, .. }) => None,
            other => panic!("a submission got {other:?}"),
        }
    }

    /// Until the job has ended, and then checks all of it, or of its last step.
    async fn follow(&mut self, job: JobId, step: JobId) -> JobState {
        loop {
            let wait_us = self.link.rng.u64(..1_500_000);
            let Message::JobInfo(info) = self.link.ask(AskJob { job, wait_us, ..AskJob::default() }).await
            else {
                panic!("no info")
            };
            assert_eq!(info.tasks(), self.plan.indexes.count * u64::from(info.steps.max(1)));
            if info.ended_us.is_some() {
                let Message::JobInfo(last) = self.link.ask(AskJob { job: step, ..AskJob::default() }).await
                else {
                    panic!("no info")
                };
                self.check_end(&last).await;
                return info.state;
            }
            match self.link.rng.u8(..20) {
                0 if !self.only_watches => {
                    self.note(|job| job.may_be_canceled = true);
                    self.control(Control { job, verb: Verb::Cancel, ..Control::default() }).await;
                }
                1..10 => _ = self.read_results(step).await,
                _ => {}
            }
        }
    }

    async fn check_end(&mut self, info: &JobInfo) {
        let records = self.read_results(info.job).await;
        assert!(self.seen.keys().copied().eq(self.plan.indexes), "a task has no result: {records:?}");
        for &state in TaskState::ALL {
            assert_eq!(
                records.iter().filter(|it| it.report.state() == state).count() as u64,
                info.count(state),
                "{state:?}"
            );
        }
        for Record { report, .. } in records.iter().filter(|it| it.report.outcome == Outcome::Exited) {
            let [first_words, last_words] =
                TaskAttempt { client: self.number, index: report.index, number: report.attempt }.output();
            assert_eq!(report.stdout, last_words);
            if !first_words.is_empty() {
                let request = ReadOutput {
                    job: info.job,
                    index: report.index,
                    attempt: report.attempt,
                    ..ReadOutput::default()
                };
                let Message::OutputPage(page) = self.link.ask(request).await else { panic!("no page") };
                assert_eq!((page.bytes, &*page.lacks), (first_words, ""), "output is lost");
            }
        }
    }

    async fn read_results(&mut self, job: JobId) -> Vec<Record> {
        let (mut cursor, mut records) = (Cursor::default(), Vec::new());
        loop {
            let Message::ResultPage(page) =
                self.link.ask(ReadResults { job, cursor, ..ReadResults::default() }).await
            else {
                panic!("no page")
            };
            cursor = page.cursor;
            records.extend(page.records);
            if page.caught_up_to.is_some() {
                break;
            }
        }
        let mut shown = BTreeMap::new();
        for Record { report, input, lacks, .. } in &records {
            self.truth.borrow().check(self.number, report);
            assert_eq!((input, &**lacks), (&self.plan.input(report.index), ""));
            assert!(shown.insert(report.index, report.clone()).is_none(), "a task has two results");
        }
        assert!(
            self.seen.iter().all(|(index, report)| shown.get(index) == Some(report)),
            "a result that was shown has changed"
        );
        self.seen = shown;
        records
    }

    async fn control(&mut self, control: Control) {
        let answer = self.link.ask(control).await;
        assert!(matches!(answer, Message::JobInfo(_)), "{answer:?}");
    }

    /// Applies a change to the simulator's record of its job, or of both of its steps.
    fn note(&self, change: impl Fn(&mut JobTruth)) {
        [0, FIRST_STEP]
            .into_iter()
            .for_each(|more| change(&mut self.truth.borrow_mut().jobs[self.number + more]));
    }

    fn name(&self) -> String {
        letter(self.number)
    }

    fn description(&self, number: usize) -> Submit {
        let template =
            Arc::new(Template { argv: vec![Word::literal(letter(number))], ..Template::default() });
        let (is_last_step, first) =
            (number == self.number, |by_index| Dependency { by_index, ..Dependency::default() });
        let detach = self.plan.is_detached().then(|| Detach {
            name: self.name(),
            key: self.name(),
            after: Vec::from_iter(self.plan.by_index.filter(|_| is_last_step).map(first)),
            step: self.plan.by_index.map(|_| letter(number)).unwrap_or_default(),
            is_last_step,
            manifest: Vec::new(),
        });
        Submit {
            template,
            policy: self.plan.policy.clone(),
            ranges: vec![self.plan.indexes],
            streamed: self.plan.has_inputs,
            detach,
            ..Submit::default()
        }
    }
}
