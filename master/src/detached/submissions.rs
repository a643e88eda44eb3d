//! Takes in jobs. One with inputs exists only once its last input is stored.

use std::collections::BTreeMap;

use kaon_runtime::ConnId;
use kaon_schema::message::{Assign, Denial, Denied, Inputs, Submit};
use kaon_schema::{InvalidJob, JobId, limits};

use super::feeds::Feeds;
use super::journal::Answer;
use super::positions::Positions;
use super::records::Records;
use crate::jobs::Jobs;
use crate::store::Write;
use crate::store::rows::{Description, Kind, Owner, Part, Standing};
use crate::users::User;

/// The most jobs that have not ended.
const MOST_UNFINISHED: usize = 100_000;
/// A row of inputs ends with the one that reaches either of these.
const INPUTS_PER_ROW: usize = 1024;
const INPUT_BYTES_PER_ROW: usize = 32 << 10;

struct Upload {
    owner: String,
    job: JobId,
    submit: Submit,
    count: u64,
}

#[derive(Default)]
pub(super) struct Submissions {
    uploads: BTreeMap<ConnId, Upload>,
}

impl Submissions {
    pub fn is_uploading(&self, conn: ConnId) -> bool {
        self.uploads.contains_key(&conn)
    }

    pub fn on_submit(
        &mut self,
        conn: ConnId,
        user: &User,
        submit: Submit,
        records: &mut Records,
        feeds: &mut Feeds,
        jobs: &mut Jobs,
        now_us: u64,
    ) -> Result<Answer, Denied> {
        self.abandon(conn, records);
        let detach = submit.detach.clone().unwrap_or_default();
        if let Some(job) = records.with_key(&user.info.name, &detach.key) {
            return Ok(Answer::Accepted(job));
        }
        let named = if detach.name.is_empty() { Ok(()) } else { kaon_schema::check_job_name(&detach.name) };
        named
            .and(submit.template.check_for_job(&submit.policy))
            .and(kaon_schema::count_tasks(&submit.ranges))
            .map_err(invalid)?;
        user.check_quota(submit.policy.needs)?;
        if submit.template.executor || detach.key.len() > limits::NAME_BYTES {
            return Err(Denied::new(
                Denial::Invalid,
                "a detached job has no executors, and a key of at most 128 bytes",
            ));
        }
        if records.jobs.len() - records.ended.len() >= MOST_UNFINISHED {
            return Err(Denied::new(
                Denial::Conflict,
                format!("{MOST_UNFINISHED} jobs have not ended; wait for some, or give one job many tasks"),
            ));
        }
        let upload = Upload { owner: user.info.name.clone(), job: jobs.new_job_id(), submit, count: 0 };
        if !upload.submit.streamed {
            return finish(upload, records, feeds, now_us);
        }
        self.uploads.insert(conn, upload);
        Ok(Answer::Staged)
    }

    pub fn on_inputs(
        &mut self,
        conn: ConnId,
        inputs: Inputs,
        records: &mut Records,
        feeds: &mut Feeds,
        now_us: u64,
    ) -> Result<Answer, Denied> {
        let mut upload = self
            .uploads
            .remove(&conn)
            .ok_or_else(|| Denied::new(Denial::Invalid, "no job waits for inputs"))?;
        let (job, total) = (upload.job, upload.count + inputs.inputs.len() as u64);
        if let Err(error) = inputs.inputs.iter().try_for_each(|input| kaon_schema::check_input(&input.bytes))
        {
            records.forget(job);
            return Err(invalid(error));
        }
        let (mut row, mut bytes) = (Vec::new(), 0);
        for input in inputs.inputs {
            (upload.count, bytes) = (upload.count + 1, bytes + input.bytes.len());
            row.push(input.bytes);
            if upload.count == total || row.len() == INPUTS_PER_ROW || bytes >= INPUT_BYTES_PER_ROW {
                records.journal.write(Write::Row(Some(job), Kind::Inputs.put(&[job.0, upload.count], &row)));
                (row, bytes) = Default::default();
            }
        }
        if inputs.last {
            return finish(upload, records, feeds, now_us).inspect_err(|_| records.forget(job));
        }
        self.uploads.insert(conn, upload);
        Ok(Answer::Staged)
    }

    /// Deletes what has come of a connection's inputs.
    pub fn abandon(&mut self, conn: ConnId, records: &mut Records) {
        self.uploads.remove(&conn).inspect(|upload| records.forget(upload.job));
    }
}

fn finish(
    Upload { owner, job, submit, count }: Upload,
    records: &mut Records,
    feeds: &mut Feeds,
    now_us: u64,
) -> Result<Answer, Denied> {
    let Submit { template, policy, ranges, streamed, detach, .. } = submit;
    let detach = detach.unwrap_or_default();
    // The same submission came on another connection meanwhile.
    if let Some(earlier) = records.with_key(&owner, &detach.key) {
        records.forget(job);
        return Ok(Answer::Accepted(earlier));
    }
    let ranges = if streamed {
        vec![[0, 1, count]]
    } else {
        ranges.iter().map(|it| [it.first, it.step, it.count]).collect()
    };
    let positions = Positions::new(&ranges).map_err(invalid)?;
    let description = Description {
        name: detach.name,
        key: detach.key,
        command: template.shown(),
        ranges,
        has_inputs: streamed,
        submitted_us: now_us,
        owner: Owner(owner),
        has_named_inputs: template.has_named_inputs,
        parcel: template.parcel.as_ref().map(|it| it.digest.clone()).unwrap_or_default(),
    };
    let frame = kaon_schema::encode(&Assign { template: template.clone(), ..Assign::default() }.into());
    records.journal.write(Part::Template(frame).put(job));
    records.add(job, description, positions, Standing::new(&policy, template.timeout_us));
    feeds.fresh_templates.insert(job, template);
    Ok(Answer::Accepted(job))
}

fn invalid(error: InvalidJob) -> Denied {
    Denied::new(Denial::Invalid, error)
}
