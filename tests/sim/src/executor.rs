//! A model of an executor: it dials its agent, and answers each batch of calls in one message.

use std::collections::VecDeque;
use std::time::Duration;

use kaon_runtime::ConnId;
use kaon_schema::message::{Hello, Ready, Reports, Task};
use kaon_schema::{Message, VERSION};

use crate::net::Net;
use crate::truth::{TaskAttempt, Truth};

pub struct ModelExecutor {
    pub conn: ConnId,
    client: usize,
    waiting: VecDeque<Task>,
    running: Option<TaskAttempt>,
    answers: Reports,
}

impl ModelExecutor {
    /// `input` is its `KAON_INPUT`, whose last word is its token.
    pub fn start(conn: ConnId, client: usize, input: &[u8], net: &mut Net) -> Self {
        let token = String::from_utf8_lossy(input).rsplit(' ').next().unwrap_or_default().to_owned();
        net.send(conn, Hello { version: VERSION, oldest_version: VERSION, token, follows_masters: false });
        Self { conn, client, waiting: VecDeque::new(), running: None, answers: Reports::default() }
    }

    /// Returns how long a call takes, if one starts.
    pub fn on_message(&mut self, message: Message, truth: &mut Truth, net: &mut Net) -> Option<Duration> {
        match message {
            Message::Welcome(_) => {
                net.send(self.conn, Ready::default());
                None
            }
            Message::Tasks(batch) => {
                assert!(self.running.is_none(), "an executor got two batches at once");
                self.answers = Reports { lease: batch.lease, claim: batch.claim, ..Reports::default() };
                self.waiting = batch.tasks.into();
                self.start_next(truth)
            }
            other => panic!("an executor got {other:?}"),
        }
    }

    /// Returns how long the next call takes, if one starts.
    pub fn on_call_ended(&mut self, truth: &mut Truth, net: &mut Net) -> Option<Duration> {
        let mut report = truth.on_exited(self.running.take()?);
        report.stdout.clear();
        report.stdout_offset = 0;
        self.answers.reports.push(report);
        if self.waiting.is_empty() {
            net.send(self.conn, std::mem::take(&mut self.answers));
        }
        self.start_next(truth)
    }

    /// Its agent can't tell which calls of the batch have run, and may send them again as the same attempts.
    pub fn die(self, truth: &mut Truth, net: &mut Net) {
        net.close(self.conn);
        if let Some(attempt) = self.running {
            truth.on_killed(attempt);
            truth.forget(attempt);
        }
        for report in self.answers.reports {
            truth.forget(TaskAttempt { client: self.client, index: report.index, number: report.attempt });
        }
    }

    fn start_next(&mut self, truth: &mut Truth) -> Option<Duration> {
        let call = self.waiting.pop_front()?;
        let attempt = TaskAttempt { client: self.client, index: call.index, number: call.attempt };
        self.running = Some(attempt);
        Some(truth.on_started(attempt, &call.input).1)
    }
}
