//! Takes in jobs and graphs. Each exists only once its last step and its last input are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::{Assign, Denial, Denied, Dependency, Detach, Inputs, Submit};
use kaon_schema::{JobId, Template, limits};

use super::no_job;
use crate::blobs::service::check_image;
use crate::holders::dispatchers::Jobs;
use crate::jobs::feeds::Feeds;
use crate::jobs::positions::Positions;
use crate::jobs::records::Records;
use crate::journal::Answer;
use crate::store::Write;
use crate::store::rows::{After, Description, Kind, Owner, Part, Standing};
use crate::users::User;

/// The most jobs and steps that have not ended.
const MOST_UNFINISHED: usize = 100_000;
/// A row of inputs ends with the one that reaches either of these.
const INPUTS_PER_ROW: usize = 1024;
const INPUT_BYTES_PER_ROW: usize = 32 << 10;

/// A job or a step, of which only inputs are stored yet.
struct Draft {
    id: JobId,
    description: Description,
    standing: Standing,
    template: Arc<Template>,
    frame: Vec<u8>,
}

/// What has come on one connection.
#[derive(Default)]
struct Upload {
    owner: String,
    name: String,
    key: String,
    graph: Option<JobId>,
    drafts: Vec<Draft>,
    step_names: BTreeSet<String>,
    bytes: usize,
    /// How many inputs the last draft has, while more may come.
    inputs: Option<u64>,
    has_last_draft: bool,
}

#[derive(Default)]
pub(super) struct Submissions {
    uploads: BTreeMap<ConnId, Upload>,
}

impl Submissions {
    pub fn is_uploading(&self, conn: ConnId) -> bool {
        self.uploads.get(&conn).is_some_and(|upload| upload.inputs.is_some())
    }

    pub fn on_submit(
        &mut self,
        (conn, user): (ConnId, &User),
        mut submit: Submit,
        records: &mut Records,
        feeds: &mut Feeds,
        jobs: &mut Jobs,
        now_us: u64,
    ) -> Result<Answer, Denied> {
        let detach = submit.detach.take().unwrap_or_default();
        submit.policy.needs = user.with_default_mem(submit.policy.needs);
        let is_continued = |upload: &Upload| upload.inputs.is_none() && upload.key == detach.key;
        if detach.step.is_empty() || !self.uploads.get(&conn).is_some_and(is_continued) {
            self.abandon(conn, records);
        }
        if let Some(job) = records.with_key(&user.info.name, &detach.key) {
            self.abandon(conn, records);
            return Ok(Answer::Accepted(job));
        }
        let mut upload = self.uploads.remove(&conn).unwrap_or_else(|| Upload {
            owner: user.info.name.clone(),
            name: detach.name.clone(),
            key: detach.key.clone(),
            graph: (!detach.step.is_empty()).then(|| jobs.new_job_id()),
            ..Upload::default()
        });
        let added = check(&submit, &detach, user, feeds.all.len() + upload.drafts.len())
            .and_then(|()| upload.add_draft(submit, detach, records, jobs));
        self.go_on(conn, upload, added, records, feeds, now_us)
    }

    pub fn on_inputs(
        &mut self,
        conn: ConnId,
        inputs: Inputs,
        records: &mut Records,
        feeds: &mut Feeds,
        now_us: u64,
    ) -> Result<Answer, Denied> {
        let mut upload = self.uploads.remove(&conn).ok_or_else(|| invalid("no job waits for inputs"))?;
        let added = upload.add_inputs(inputs, records);
        self.go_on(conn, upload, added, records, feeds, now_us)
    }

    /// Deletes what has come of a connection's inputs.
    pub fn abandon(&mut self, conn: ConnId, records: &mut Records) {
        self.uploads.remove(&conn).inspect(|upload| upload.discard(records));
    }

    fn go_on(
        &mut self,
        conn: ConnId,
        upload: Upload,
        added: Result<(), Denied>,
        records: &mut Records,
        feeds: &mut Feeds,
        now_us: u64,
    ) -> Result<Answer, Denied> {
        added.inspect_err(|_| upload.discard(records))?;
        if upload.inputs.is_some() || !upload.has_last_draft {
            self.uploads.insert(conn, upload);
            return Ok(Answer::Staged);
        }
        // The same submission came on another connection meanwhile.
        if let Some(earlier) = records.with_key(&upload.owner, &upload.key) {
            upload.discard(records);
            return Ok(Answer::Accepted(earlier));
        }
        let positions = upload.positions(records).inspect_err(|_| upload.discard(records))?;
        Ok(Answer::Accepted(upload.finish(positions, records, feeds, now_us)))
    }
}

impl Upload {
    fn add_draft(
        &mut self,
        submit: Submit,
        detach: Detach,
        records: &Records,
        jobs: &mut Jobs,
    ) -> Result<(), Denied> {
        let Submit { template, policy, ranges, streamed, .. } = submit;
        let frame = kaon_schema::encode(&Assign { template: template.clone(), ..Assign::default() }.into());
        self.bytes +=
            frame.len() + detach.manifest.len() + size_of_val(&detach.after[..]) + size_of_val(&ranges[..]);
        if self.drafts.len() == limits::STEPS || self.bytes > limits::GRAPH_BYTES {
            return Err(invalid(format!(
                "a graph has at most {} steps, and {} MiB of commands and environments; use arrays, or --clean-env",
                limits::STEPS,
                limits::GRAPH_BYTES >> 20
            )));
        }
        if !self.step_names.insert(detach.step.clone()) {
            return Err(invalid(format!("two steps are named {}; rename one", detach.step)));
        }
        let after = detach.after.iter().map(|&it| self.resolve(it, records)).collect::<Result<_, _>>()?;
        let description = Description {
            name: if self.graph.is_some() { detach.step } else { detach.name },
            key: if self.graph.is_some() { String::new() } else { detach.key },
            command: template.shown(),
            ranges: ranges.iter().map(|it| [it.first, it.step, it.count]).collect(),
            has_inputs: streamed,
            submitted_us: 0,
            owner: Owner(self.owner.clone()),
            has_named_inputs: template.has_named_inputs,
            bundle: template.bundle.as_ref().map(|it| it.digest.clone()).unwrap_or_default(),
            after,
            graph: self.graph.map(|graph| graph.0),
        };
        let mut standing = Standing::new(&policy, template.timeout_us);
        standing.manifest = detach.manifest;
        self.drafts.push(Draft { id: jobs.new_job_id(), description, standing, template, frame });
        (self.inputs, self.has_last_draft) =
            (streamed.then_some(0), self.graph.is_none() || detach.is_last_step);
        Ok(())
    }

    fn resolve(
        &self,
        Dependency { job, step, by_index }: Dependency,
        records: &Records,
    ) -> Result<After, Denied> {
        let job = match job {
            JobId(0) => {
                self.drafts
                    .get(step as usize)
                    .ok_or_else(|| invalid("a step depends only on earlier ones"))?
                    .id
            }
            _ if by_index => {
                return Err(invalid("only the steps of one graph depend on each other by index"));
            }
            _ => records.shown(job).map(|_| job).ok_or_else(|| no_job(job))?,
        };
        Ok(After { job: job.0, by_index })
    }

    fn add_inputs(&mut self, inputs: Inputs, records: &mut Records) -> Result<(), Denied> {
        let (Some(mut count), Some(Draft { id, description, .. })) = (self.inputs, self.drafts.last_mut())
        else {
            return Err(invalid("no job waits for inputs"));
        };
        inputs.inputs.iter().try_for_each(|input| kaon_schema::check_input(&input.bytes)).map_err(invalid)?;
        let (total, mut row, mut bytes) = (count + inputs.inputs.len() as u64, Vec::new(), 0);
        for input in inputs.inputs {
            (count, bytes) = (count + 1, bytes + input.bytes.len());
            row.push(input.bytes);
            if count == total || row.len() == INPUTS_PER_ROW || bytes >= INPUT_BYTES_PER_ROW {
                records.journal.write(Write::Row(Some(*id), Kind::Inputs.put(&[id.0, count], &row)));
                (row, bytes) = Default::default();
            }
        }
        (description.ranges, self.inputs) = (vec![[0, 1, count]], (!inputs.last).then_some(count));
        Ok(())
    }

    /// Of each draft, if all of them can be jobs.
    fn positions(&self, records: &Records) -> Result<Vec<Positions>, Denied> {
        let mut all = Vec::<Positions>::new();
        for Draft { description, .. } in &self.drafts {
            let own = Positions::new(&description.ranges).map_err(invalid)?;
            for &After { job, by_index } in &description.after {
                match self.drafts.binary_search_by_key(&JobId(job), |draft| draft.id) {
                    Ok(at) if by_index && !all[at].has_same_indexes(&own) => {
                        return Err(invalid(format!(
                            "step {} follows step {} index by index, but their indexes differ: they have {} and {} tasks\n  \
                             hint: give them the same tasks, or use `after` in place of `after_each`",
                            description.name, self.drafts[at].description.name, own.count, all[at].count
                        )));
                    }
                    // It was forgotten while the inputs came, and may have failed.
                    Err(_) if !records.jobs.contains_key(&JobId(job)) => return Err(no_job(JobId(job))),
                    _ => {}
                }
            }
            all.push(own);
        }
        Ok(all)
    }

    fn finish(
        self,
        positions: Vec<Positions>,
        records: &mut Records,
        feeds: &mut Feeds,
        now_us: u64,
    ) -> JobId {
        let id = self.graph.unwrap_or(self.drafts[0].id);
        if self.graph.is_some() {
            let names = Vec::from_iter(self.drafts.iter().map(|draft| &*draft.description.name));
            let description = Description {
                name: self.name,
                key: self.key,
                command: format!("steps: {:.200}", names.join(", ")),
                submitted_us: now_us,
                owner: Owner(self.owner),
                ..Description::default()
            };
            records.add(id, description, Positions::default(), self.drafts[0].standing.clone());
        }
        for (Draft { id, description, standing, template, frame }, positions) in
            self.drafts.into_iter().zip(positions)
        {
            records.journal.write(Part::Template(frame).put(id));
            records.add(id, Description { submitted_us: now_us, ..description }, positions, standing);
            feeds.fresh_templates.insert(id, template);
        }
        id
    }

    fn discard(&self, records: &mut Records) {
        records.forget(self.drafts.iter().filter(|it| it.description.has_inputs).map(|it| it.id));
    }
}

fn check(submit: &Submit, detach: &Detach, user: &User, unfinished: usize) -> Result<(), Denied> {
    let named = if detach.name.is_empty() { Ok(()) } else { kaon_schema::check_job_name(&detach.name) };
    named
        .and(if detach.step.is_empty() { Ok(()) } else { kaon_schema::check_step_name(&detach.step) })
        .and(submit.template.check_for_job(&submit.policy))
        .and(check_image(&submit.template))
        .and(kaon_schema::count_tasks(&submit.ranges))
        .map_err(invalid)?;
    user.check_quota(submit.policy.needs)?;
    if submit.template.executor || detach.key.len() > limits::NAME_BYTES {
        return Err(invalid("a detached job has no executors, and a key of at most 128 bytes"));
    }
    if detach.manifest.len() > limits::MANIFEST_BYTES {
        return Err(invalid("the list of sent files is too long; send their folder"));
    }
    if detach.after.len() > limits::STEPS {
        return Err(invalid(format!("a job depends on at most {} others", limits::STEPS)));
    }
    if unfinished >= MOST_UNFINISHED {
        return Err(Denied::new(
            Denial::Conflict,
            format!(
                "{MOST_UNFINISHED} jobs and steps have not ended; wait for some, or give one job many tasks"
            ),
        ));
    }
    Ok(())
}

fn invalid(error: impl ToString) -> Denied {
    Denied::new(Denial::Invalid, error)
}
