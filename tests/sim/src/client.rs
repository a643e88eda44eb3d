//! Clients, each with one job. They are written as `async` so that they read in order, and are polled by hand.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use kaon_runtime::ConnId;
use kaon_schema::message::{
    AskJob, Control, Cursor, Denial, Denied, Dependency, Detach, Input, Inputs, JobInfo, JobState, ListJobs,
    ReadOutput, ReadResults, Record, Submit, Verb,
};
use kaon_schema::{JobId, Message, Outcome, Report, STORE_SHARD, TaskState, Template, Word};

use crate::master::Master;
use crate::net::{Event, Net, Node};
use crate::truth::{Attempt, FIRST_STEP, JobTruth, Plan, Truth};

/// What a script and its driver share.
#[derive(Default)]
struct Port {
    outgoing: Option<Message>,
    /// `None` is the end of the connection.
    incoming: VecDeque<Option<Message>>,
    pause: Option<Duration>,
    is_asleep: bool,
}

pub struct Client {
    node: Node,
    shard: u32,
    conn: Option<ConnId>,
    port: Rc<RefCell<Port>>,
    /// Absent once it is done.
    script: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl Client {
    pub fn start(plan: Plan, is_meek: bool, truth: &Rc<RefCell<Truth>>, net: &mut Net) -> Self {
        let (number, port) = (truth.borrow_mut().add(plan.clone()), Rc::<RefCell<Port>>::default());
        let (node, shard) =
            (Node::Client(number), if plan.is_detached { STORE_SHARD } else { net.rng.u32(..) });
        let script = Script {
            number,
            plan,
            is_meek,
            port: port.clone(),
            truth: truth.clone(),
            rng: net.rng.fork(),
            seen: BTreeMap::new(),
        };
        let delay = Duration::from_millis(net.rng.u64(..2000));
        net.wake(node, delay, 0);
        Self { node, shard, conn: None, port, script: Some(Box::pin(script.run())) }
    }

    pub fn is_done(&self) -> bool {
        self.script.is_none()
    }

    pub fn on_event(&mut self, event: Event, mut master: Option<&mut Master>, net: &mut Net) {
        match event {
            Event::Frame(_, frame) => match kaon_schema::decode(&frame).expect("it is sound") {
                Message::Welcome(_) => {}
                message => self.port.borrow_mut().incoming.push_back(Some(message)),
            },
            Event::Closed(_) => {
                self.conn = None;
                self.port.borrow_mut().incoming.push_back(None);
            }
            Event::Wake(_) => self.port.borrow_mut().is_asleep = false,
        }
        while let Some(script) = &mut self.script {
            if script.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                self.script = None;
                self.conn.take().map(|conn| net.close(conn));
            }
            let mut port = self.port.borrow_mut();
            port.pause.take().into_iter().for_each(|time| net.wake(self.node, time, 0));
            let Some(message) = port.outgoing.take() else { return };
            self.conn =
                self.conn.or_else(|| master.as_mut().map(|master| master.dial(self.node, self.shard, net)));
            match self.conn {
                Some(conn) => return net.send(conn, message),
                None => port.incoming.push_back(None),
            }
        }
    }
}

struct Script {
    number: usize,
    plan: Plan,
    /// Whether it leaves its job alone.
    is_meek: bool,
    port: Rc<RefCell<Port>>,
    truth: Rc<RefCell<Truth>>,
    rng: Rng,
    /// The results that it has been shown, which may never change or vanish.
    seen: BTreeMap<u64, Report>,
}

impl Script {
    async fn run(mut self) {
        if !self.plan.is_detached {
            return self.run_attached().await;
        }
        let job = loop {
            match self.submit().await {
                Some(job) => break job,
                None => self.pause(300).await,
            }
        };
        let Message::JobList(steps) = self.ask(ListJobs { graph: job, ..ListJobs::default() }).await else {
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
            if self.is_meek
                || self.rng.u8(..3) > 0
                || (self.plan.by_index.is_some() && state == JobState::Succeeded)
            {
                break;
            }
            self.seen.retain(|_, report| report.succeeded());
            self.note(|job| job.rounds += 1);
            self.control(Control { job, verb: Verb::Retry, round, ..Control::default() }).await;
            round += 1;
        }
        let Message::JobList(list) = self.ask(ListJobs::default()).await else { panic!("no list") };
        let own = Vec::from_iter(
            list.jobs.iter().filter(|info| info.name == self.name()).map(|info| (info.job, info.round)),
        );
        assert_eq!(own, [(job, round)], "what was sent again took effect twice");
        assert!(list.jobs.iter().all(|info| !info.name.is_empty()), "an attached job was stored");
        let forget = Control { job, verb: Verb::Forget, ..Control::default() };
        while !matches!(
            self.exchange(forget.clone().into()).await,
            Some(Message::Denied(Denied { kind: Denial::NotFound, .. }))
        ) {
            self.pause(300).await;
        }
    }

    async fn run_attached(&mut self) {
        self.port.borrow_mut().outgoing = Some(self.description(self.number).into());
        if self.plan.is_endless() {
            return self.pause(5000).await;
        }
        let leaves_after = if self.rng.u8(..4) == 0 { self.rng.usize(..5) } else { usize::MAX };
        while let Some(message) = self.receive().await.filter(|_| self.seen.len() < leaves_after) {
            match message {
                Message::Results(results) => results.reports.into_iter().for_each(|report| {
                    self.truth.borrow().check(self.number, &report);
                    assert!(self.seen.insert(report.index, report).is_none(), "a task has two results");
                }),
                Message::JobEnd(end) => {
                    return assert_eq!(end.issued, self.seen.len() as u64, "a task has no result");
                }
                _ => {}
            }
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
                    answer = self.exchange(request).await?;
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
            let patience_us = self.rng.u64(..1_500_000);
            let Message::JobInfo(info) = self.ask(AskJob { job, patience_us, ..AskJob::default() }).await
            else {
                panic!("no info")
            };
            assert_eq!(info.tasks(), self.plan.indexes.count * u64::from(info.steps.max(1)));
            if info.ended_us.is_some() {
                let Message::JobInfo(last) = self.ask(AskJob { job: step, ..AskJob::default() }).await else {
                    panic!("no info")
                };
                self.check_end(&last).await;
                return info.state;
            }
            match self.rng.u8(..20) {
                0 if !self.is_meek => {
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
                Attempt { client: self.number, index: report.index, number: report.attempt }.output();
            assert_eq!(report.stdout, last_words);
            if !first_words.is_empty() {
                let request = ReadOutput {
                    job: info.job,
                    index: report.index,
                    attempt: report.attempt,
                    ..ReadOutput::default()
                };
                let Message::OutputPage(page) = self.ask(request).await else { panic!("no page") };
                assert_eq!((page.bytes, &*page.lacks), (first_words, ""), "output is lost");
            }
        }
    }

    async fn read_results(&mut self, job: JobId) -> Vec<Record> {
        let (mut cursor, mut records) = (Cursor::default(), Vec::new());
        loop {
            let Message::ResultPage(page) =
                self.ask(ReadResults { job, cursor, ..ReadResults::default() }).await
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
        let answer = self.ask(control).await;
        assert!(matches!(answer, Message::JobInfo(_)), "{answer:?}");
    }

    /// Until it is answered. Only the store may refuse: a job that was acknowledged exists.
    async fn ask(&mut self, request: impl Into<Message>) -> Message {
        let request = request.into();
        loop {
            match self.exchange(request.clone()).await {
                None | Some(Message::Denied(Denied { kind: Denial::Store, .. })) => self.pause(300).await,
                Some(Message::Denied(denied)) => panic!("{request:?} was denied: {denied:?}"),
                Some(answer) => return answer,
            }
        }
    }

    async fn exchange(&mut self, request: Message) -> Option<Message> {
        self.port.borrow_mut().incoming.clear();
        self.port.borrow_mut().outgoing = Some(request);
        self.receive().await
    }

    async fn receive(&self) -> Option<Message> {
        std::future::poll_fn(|_| {
            self.port.borrow_mut().incoming.pop_front().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    async fn pause(&mut self, most_ms: u64) {
        self.port.borrow_mut().pause = Some(Duration::from_millis(self.rng.u64(1..most_ms)));
        self.port.borrow_mut().is_asleep = true;
        std::future::poll_fn(|_| if self.port.borrow().is_asleep { Poll::Pending } else { Poll::Ready(()) })
            .await;
    }

    /// Tells the truth about its job, or about both of its steps.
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
        let detach = self.plan.is_detached.then(|| Detach {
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
            horizon: None,
            detach,
        }
    }
}

fn letter(number: usize) -> String {
    char::from(b'a' + number as u8).into()
}
