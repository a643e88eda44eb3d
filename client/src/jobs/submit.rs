//! Hands jobs and graphs to the master.

use std::ffi::CStr;
use std::path::PathBuf;
use std::sync::Arc;

use kaon_runtime::LinkError;
use kaon_schema::message::{Dependency, Detach, Input, Inputs, Submit};
use kaon_schema::{InvalidJob, JobId, Message, limits};

use super::manifest::SentFilesManifest;
use super::{BadGraph, Graph};
use crate::connection::Bundle;
use crate::spec::Inheritance;
use crate::{BadJob, Error, Job, RetryingConnection, Tasks};

/// This much of a job's inputs is read before the master hears of it. The rest is read while the master stores those.
const READ_AHEAD_BYTES: usize = 4 << 20;

/// A job or a step, which keeps the inputs that it has read so that it can be sent again.
pub(super) struct Submission {
    submit: Submit,
    /// Each is ended by a NUL, which none holds.
    inputs: Vec<u8>,
    unread: Option<Box<dyn Iterator<Item = std::io::Result<Vec<u8>>> + Send>>,
    files: Vec<PathBuf>,
    inheritance: Inheritance,
}

impl Submission {
    pub fn of_job(job: Job, detach: Detach) -> Result<Self, Error> {
        let submit = Submit { detach: Some(detach), horizon: None, ..job.to_submit()? };
        if job.stdin.is_some() {
            return Err(BadJob::from(InvalidJob::Stdin).into());
        }
        let inheritance = job.inheritance();
        let unread = if let Tasks::Inputs(inputs) = job.tasks { Some(inputs.source) } else { None };
        let mut submission = Self { submit, inputs: Vec::new(), unread, files: job.spec.send, inheritance };
        submission.read_up_to(READ_AHEAD_BYTES).map(|()| submission)
    }

    /// What the graph comes after is passed on to the steps that come after no other.
    pub fn of_graph(graph: Graph, detach: &Detach) -> Result<Vec<Self>, Error> {
        let last = graph.steps.len() - 1;
        let submission = |(at, (step, after)): (usize, (super::Step, Vec<Dependency>))| {
            let after = if after.is_empty() { detach.after.clone() } else { after };
            let detach =
                Detach { after, step: step.name.clone(), is_last_step: at == last, ..detach.clone() };
            Self::of_job(step.job, detach)
                .and_then(|mut submission| submission.read_up_to(usize::MAX).map(|()| submission))
                .map_err(|error| BadJob::from(BadGraph::Step(step.name, error.into())).into())
        };
        graph.steps.into_iter().enumerate().map(submission).collect()
    }

    fn read_up_to(&mut self, bytes: usize) -> Result<(), Error> {
        while let Some(source) = self.unread.as_mut().filter(|_| self.inputs.len() < bytes) {
            let Some(input) = source.next().transpose().map_err(Error::Input)? else {
                self.unread = None;
                break;
            };
            kaon_schema::check_input(&input).map_err(BadJob::from)?;
            self.inputs.extend_from_slice(&input);
            self.inputs.push(0);
        }
        Ok(())
    }

    /// The batch that begins `at` so many bytes, and where the next does, if there is one.
    fn batch(&mut self, mut at: usize) -> Result<(Message, Option<usize>), Error> {
        self.read_up_to(at + limits::BATCH_BYTES)?;
        let (mut inputs, mut bytes) = (Vec::new(), 0);
        while bytes < limits::BATCH_BYTES
            && let Ok(input) = CStr::from_bytes_until_nul(&self.inputs[at..])
        {
            (at, bytes) = (at + input.count_bytes() + 1, bytes + input.count_bytes() + 17);
            inputs.push(Input { bytes: input.to_bytes().to_vec(), refusal: String::new() });
        }
        let last = at == self.inputs.len() && self.unread.is_none();
        Ok((Inputs { job: JobId(0), inputs, last }.into(), (!last).then_some(at)))
    }
}

pub(super) fn detach(name: Option<&str>, after: &[JobId]) -> Result<Detach, BadJob> {
    name.map(kaon_schema::check_job_name).transpose()?;
    Ok(Detach {
        name: name.unwrap_or_default().into(),
        key: kaon_runtime::tls::hex(&kaon_runtime::tls::random::<16>()),
        after: after.iter().map(|&job| Dependency { job, ..Dependency::default() }).collect(),
        ..Detach::default()
    })
}

/// The master may accept at any point. It does so at once if it stored the same submission before a restart.
pub(super) fn send(
    connection: &mut RetryingConnection,
    submissions: &mut [Submission],
) -> Result<JobId, Error> {
    for Submission { submit, files, inheritance, .. } in &mut *submissions {
        inheritance.add_to(Arc::make_mut(&mut submit.template), connection.connector().is_embedded());
        if let Some(bundle) = Bundle::send(files, connection)? {
            bundle.attach_to(&mut submit.template);
        }
        if let Some(detach) = &mut submit.detach {
            detach.manifest = SentFilesManifest::of_job(files)?;
        }
    }
    connection.with_retries(|connection, _| {
        for submission in &mut *submissions {
            let mut next = Some((submission.submit.clone().into(), submission.submit.streamed.then_some(0)));
            while let Some((request, at)) = next.take() {
                let prepare = || at.map(|at| submission.batch(at)).transpose().map(|batch| next = batch);
                match connection.exchange_while(request, prepare)? {
                    Message::Accepted(accepted) => return Ok(accepted.job),
                    Message::Staged(_) => {}
                    other => return Err(LinkError::Unexpected(other.name()).into()),
                }
            }
        }
        Err(LinkError::Unexpected("Staged").into())
    })
}
