//! Hands jobs and graphs to the master.

use std::path::PathBuf;

use kaon_runtime::LinkError;
use kaon_schema::message::{Dependency, Detach, Input, Inputs, Submit};
use kaon_schema::{JobId, Message, limits};

use super::graph::{BadGraph, Graph};
use crate::images::parcel::Parcel;
use crate::{BadJob, Error, Job, Line, Tasks};

/// A job or a step with all of its inputs, so that it can be sent again.
pub(super) struct Upload {
    submit: Submit,
    /// Each is ended by a NUL, which none holds.
    inputs: Vec<u8>,
    files: Vec<PathBuf>,
}

impl Upload {
    pub fn of_job(job: Job, detach: Detach) -> Result<Self, Error> {
        let submit = Submit { detach: Some(detach), horizon: None, ..job.to_submit()? };
        let mut inputs = Vec::new();
        if let Tasks::Inputs(source) = job.tasks {
            for input in source.source {
                let input = input.map_err(Error::Input)?;
                kaon_schema::check_input(&input).map_err(BadJob::from)?;
                inputs.extend_from_slice(&input);
                inputs.push(0);
            }
        }
        Ok(Self { submit, inputs, files: job.send })
    }

    /// What the graph comes after is passed on to the steps that come after no other.
    pub fn of_graph(graph: Graph, detach: &Detach) -> Result<Vec<Self>, Error> {
        let last = graph.steps.len() - 1;
        let upload = |(at, (step, after)): (usize, (super::Step, Vec<Dependency>))| {
            let after = if after.is_empty() { detach.after.clone() } else { after };
            let detach =
                Detach { after, step: step.name.clone(), is_last_step: at == last, ..detach.clone() };
            Self::of_job(step.job, detach)
                .map_err(|error| BadJob::from(BadGraph::Step(step.name, error.into())).into())
        };
        graph.steps.into_iter().enumerate().map(upload).collect()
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

/// The master may accept at any point: it does at once if it has them from before a restart.
pub(super) fn send(line: &mut Line, uploads: &mut [Upload]) -> Result<JobId, Error> {
    for Upload { submit, files, .. } in &mut *uploads {
        Parcel::send(files, line)?.inspect(|parcel| parcel.enclose_in(submit));
    }
    line.converse(|line, _| {
        for request in uploads.iter().flat_map(requests) {
            match line.exchange(request)? {
                Message::Accepted(accepted) => return Ok(accepted.job),
                Message::Staged(_) => {}
                other => return Err(LinkError::Unexpected(other.name()).into()),
            }
        }
        Err(LinkError::Unexpected("Staged").into())
    })
}

fn requests(Upload { submit, inputs, .. }: &Upload) -> impl Iterator<Item = Message> {
    let (mut left, mut is_done) = (inputs.split_inclusive(|&byte| byte == 0).peekable(), !submit.streamed);
    let batch = move || {
        let (mut inputs, mut bytes) = (Vec::new(), 0);
        while let Some(input) = left.next_if(|_| bytes < limits::BATCH_BYTES) {
            bytes += input.len() + 16;
            inputs.push(Input { bytes: input[..input.len() - 1].to_vec() });
        }
        let last = left.peek().is_none();
        (!std::mem::replace(&mut is_done, last)).then(|| Inputs { job: JobId(0), inputs, last }.into())
    };
    [submit.clone().into()].into_iter().chain(std::iter::from_fn(batch))
}
