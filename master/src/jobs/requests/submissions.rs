//! Takes in jobs and graphs. Each exists only once its last step and its last input are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::{Accepted, Assign, Denial, Denied, Dependency, Detach, Inputs, Staged, Submit};
use kaon_schema::{EarlierStep, JobId, Range, Template, limits};

use crate::auth::User;
use crate::blobs::check_image;
use crate::ids::IdSource;
use crate::jobs::loader::TaskLoaders;
use crate::jobs::positions::TaskPositions;
use crate::jobs::records::JobRecords;
use crate::jobs::{JobContext, no_job};
use crate::journal::Journal;
use crate::pending::Served;
use crate::store::StoreWrite;
use crate::store::rows::{JobDescription, JobRow, OwnerName, RowKind, StoredDependency, StoredJobState};

/// The most jobs and steps that have not ended.
const MAX_UNFINISHED: usize = 100_000;
/// A row of inputs ends with the one that reaches either of these.
const INPUTS_PER_ROW: usize = 1024;
const INPUT_BYTES_PER_ROW: usize = 32 << 10;

/// A job or a step that is being submitted. Only its inputs are stored so far.
struct DraftJob {
    id: JobId,
    description: JobDescription,
    job_state: StoredJobState,
    template: Arc<Template>,
    frame: Vec<u8>,
}

/// What one client has sent so far of a job or a graph.
#[derive(Default)]
struct OpenSubmission {
    owner: String,
    name: String,
    key: String,
    graph: Option<JobId>,
    drafts: Vec<DraftJob>,
    step_names: BTreeSet<String>,
    bytes: usize,
    /// How many inputs the last draft has, while more may come.
    inputs: Option<u64>,
    has_last_draft: bool,
}

#[derive(Default)]
pub(crate) struct Submissions {
    open: BTreeMap<ConnId, OpenSubmission>,
}

impl Submissions {
    pub fn expects_inputs(&self, conn: ConnId) -> bool {
        self.open.get(&conn).is_some_and(|submission| submission.inputs.is_some())
    }

    pub fn on_submit(
        &mut self,
        conn: ConnId,
        user: &User,
        mut submit: Submit,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        cx: &mut JobContext<'_>,
    ) -> Result<Served, Denied> {
        let detach = submit.detach.take().unwrap_or_default();
        submit.policy.needs = user.with_default_mem(submit.policy.needs);
        let is_continued =
            |submission: &OpenSubmission| submission.inputs.is_none() && submission.key == detach.key;
        if detach.step.is_empty() || !self.open.get(&conn).is_some_and(is_continued) {
            self.abandon(conn, records, cx.journal);
        }
        if let Some(job) = records.with_key(&user.info.name, &detach.key) {
            self.abandon(conn, records, cx.journal);
            return Ok(Served::when_stored(Accepted { job }));
        }
        let mut submission = self.open.remove(&conn).unwrap_or_else(|| OpenSubmission {
            owner: user.info.name.clone(),
            name: detach.name.clone(),
            key: detach.key.clone(),
            graph: (!detach.step.is_empty()).then(|| cx.shard.ids.new_job_id()),
            ..OpenSubmission::default()
        });
        let added = check(&submit, &detach, user, loaders.all.len() + submission.drafts.len())
            .and_then(|()| submission.add_draft(submit, detach, records, &mut cx.shard.ids));
        self.continue_or_finish(conn, submission, added, records, loaders, cx)
    }

    pub fn on_inputs(
        &mut self,
        conn: ConnId,
        inputs: Inputs,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        cx: &mut JobContext<'_>,
    ) -> Result<Served, Denied> {
        let mut submission = self.open.remove(&conn).ok_or_else(|| invalid("no job waits for inputs"))?;
        let added = submission.add_inputs(inputs, cx.journal);
        self.continue_or_finish(conn, submission, added, records, loaders, cx)
    }

    /// Drops the client's unfinished submission, and deletes the inputs that it has sent.
    pub fn abandon(&mut self, conn: ConnId, records: &mut JobRecords, journal: &mut Journal) {
        if let Some(submission) = self.open.remove(&conn) {
            submission.discard(records, journal);
        }
    }

    fn continue_or_finish(
        &mut self,
        conn: ConnId,
        submission: OpenSubmission,
        added: Result<(), Denied>,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        cx: &mut JobContext<'_>,
    ) -> Result<Served, Denied> {
        added.inspect_err(|_| submission.discard(records, cx.journal))?;
        if submission.inputs.is_some() || !submission.has_last_draft {
            self.open.insert(conn, submission);
            return Ok(Served::when_stored(Staged {}));
        }
        // The same submission came on another connection meanwhile.
        if let Some(earlier) = records.with_key(&submission.owner, &submission.key) {
            submission.discard(records, cx.journal);
            return Ok(Served::when_stored(Accepted { job: earlier }));
        }
        let positions =
            submission.positions(records).inspect_err(|_| submission.discard(records, cx.journal))?;
        let job = submission.finish(positions, records, loaders, cx.journal, cx.shard.now_us());
        Ok(Served::when_stored(Accepted { job }))
    }
}

impl OpenSubmission {
    fn add_draft(
        &mut self,
        submit: Submit,
        detach: Detach,
        records: &JobRecords,
        ids: &mut IdSource,
    ) -> Result<(), Denied> {
        let Submit { mut template, policy, ranges, streamed, command, .. } = submit;
        let after: Vec<_> =
            detach.after.iter().map(|&it| self.resolve(it, records)).collect::<Result<_, _>>()?;
        let needs_success = |job| {
            detach
                .after
                .iter()
                .zip(&after)
                .any(|(sent, it)| it.job == job && (!sent.is_any_end || it.by_index))
        };
        let only_ends = detach.after.iter().zip(&after).filter(|(sent, _)| sent.is_any_end);
        let after_any = only_ends.map(|(_, it)| it.job).filter(|&job| !needs_success(job)).collect();
        Arc::make_mut(&mut template).earlier_steps = self.steps_with_files(&after);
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
        let description = JobDescription {
            name: if self.graph.is_some() { detach.step } else { detach.name },
            key: if self.graph.is_some() { String::new() } else { detach.key },
            command: if command.is_empty() { template.shown() } else { crate::work::shortened(command) },
            ranges: ranges.iter().map(|it| [it.first, it.step, it.count]).collect(),
            has_inputs: streamed,
            submitted_us: 0,
            owner: OwnerName(self.owner.clone()),
            has_named_inputs: template.has_named_inputs,
            bundle: template.bundle.as_ref().map(|it| it.digest.clone()).unwrap_or_default(),
            after,
            graph: self.graph.map(|graph| graph.0),
            after_any,
        };
        let mut job_state = StoredJobState::new(&policy, template.timeout_us);
        job_state.manifest = detach.manifest;
        job_state.task_data = template.task_data.clone().map(|blob| (blob.digest, blob.bytes));
        self.drafts.push(DraftJob { id: ids.new_job_id(), description, job_state, template, frame });
        self.inputs = streamed.then_some(0);
        self.has_last_draft = self.graph.is_none() || detach.is_last_step;
        Ok(())
    }

    /// The steps before a step that return files, oldest first. Its tasks get only the files of their own index from a
    /// step that they follow by index all the way.
    fn steps_with_files(&self, after: &[StoredDependency]) -> Vec<EarlierStep> {
        let mut found = BTreeMap::<JobId, EarlierStep>::new();
        for &StoredDependency { job, by_index } in after {
            let Ok(at) = self.drafts.binary_search_by_key(&JobId(job), |draft| draft.id) else { continue };
            let DraftJob { id, description, template, .. } = &self.drafts[at];
            let own = (!template.returns.is_empty()).then(|| {
                let ranges =
                    description.ranges.iter().map(|&[first, step, count]| Range { first, step, count });
                EarlierStep { job: *id, by_index: true, ranges: ranges.collect(), round: 0 }
            });
            for step in template.earlier_steps.iter().chain(&own) {
                found.entry(step.job).or_insert_with(|| step.clone()).by_index &= by_index && step.by_index;
            }
        }
        found.into_values().collect()
    }

    fn resolve(
        &self,
        Dependency { job, step, by_index, .. }: Dependency,
        records: &JobRecords,
    ) -> Result<StoredDependency, Denied> {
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
            _ => records.stored(job).map(|_| job).ok_or_else(|| no_job(job))?,
        };
        Ok(StoredDependency { job: job.0, by_index })
    }

    fn add_inputs(&mut self, inputs: Inputs, journal: &mut Journal) -> Result<(), Denied> {
        let (Some(mut count), Some(DraftJob { id, description, template, .. })) =
            (self.inputs, self.drafts.last_mut())
        else {
            return Err(invalid("no job waits for inputs"));
        };
        inputs.inputs.iter().try_for_each(|input| template.check_input(&input.bytes)).map_err(invalid)?;
        let (total, mut row, mut bytes) = (count + inputs.inputs.len() as u64, Vec::new(), 0);
        for input in inputs.inputs {
            count += 1;
            bytes += input.bytes.len();
            row.push(input.bytes);
            if count == total || row.len() == INPUTS_PER_ROW || bytes >= INPUT_BYTES_PER_ROW {
                journal.write(StoreWrite::Row(Some(*id), RowKind::Inputs.put(&[id.0, count], &row)));
                row.clear();
                bytes = 0;
            }
        }
        description.ranges = vec![[0, 1, count]];
        self.inputs = (!inputs.last).then_some(count);
        Ok(())
    }

    /// Checks the drafts against each other, and returns the positions of each.
    fn positions(&self, records: &JobRecords) -> Result<Vec<TaskPositions>, Denied> {
        let mut all = Vec::<TaskPositions>::new();
        for DraftJob { description, .. } in &self.drafts {
            let own = TaskPositions::new(&description.ranges).map_err(invalid)?;
            for &StoredDependency { job, by_index } in &description.after {
                match self.drafts.binary_search_by_key(&JobId(job), |draft| draft.id) {
                    Ok(at) if by_index && !all[at].has_same_indexes(&own) => {
                        return Err(invalid(format!(
                            "step {} follows step {} index by index, but their indexes differ: they have {} and {} tasks\n  \
                             hint: give them the same tasks, or use `after` in place of `after_each`",
                            description.name, self.drafts[at].description.name, own.count, all[at].count
                        )));
                    }
                    // The job that it depends on was forgotten while the inputs arrived, and may have failed.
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
        positions: Vec<TaskPositions>,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        journal: &mut Journal,
        now_us: u64,
    ) -> JobId {
        let id = self.graph.unwrap_or(self.drafts[0].id);
        if self.graph.is_some() {
            let names = Vec::from_iter(self.drafts.iter().map(|draft| &*draft.description.name));
            let description = JobDescription {
                name: self.name,
                key: self.key,
                command: format!("steps: {:.200}", names.join(", ")),
                submitted_us: now_us,
                owner: OwnerName(self.owner),
                ..JobDescription::default()
            };
            records.add(id, description, TaskPositions::default(), self.drafts[0].job_state.clone(), journal);
        }
        for (DraftJob { id, description, job_state, template, frame }, positions) in
            self.drafts.into_iter().zip(positions)
        {
            journal.write(JobRow::Template(frame).put(id));
            records.add(
                id,
                JobDescription { submitted_us: now_us, ..description },
                positions,
                job_state,
                journal,
            );
            loaders.templates.insert(id, template);
        }
        id
    }

    fn discard(&self, records: &mut JobRecords, journal: &mut Journal) {
        records.forget(self.drafts.iter().filter(|it| it.description.has_inputs).map(|it| it.id), journal);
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
    user.check_timeout(submit.template.timeout_us)?;
    if submit.template.executor || detach.key.len() > limits::NAME_BYTES {
        return Err(invalid("a detached job has no executors, and a key of at most 128 bytes"));
    }
    if detach.manifest.len() > limits::MANIFEST_BYTES {
        return Err(invalid("the list of sent files is too long; send their folder"));
    }
    if detach.after.len() > limits::STEPS {
        return Err(invalid(format!("a job depends on at most {} others", limits::STEPS)));
    }
    if unfinished >= MAX_UNFINISHED {
        return Err(Denied::new(
            Denial::Conflict,
            format!(
                "{MAX_UNFINISHED} jobs and steps have not ended; wait for some, or give one job many tasks"
            ),
        ));
    }
    Ok(())
}

fn invalid(error: impl ToString) -> Denied {
    Denied::new(Denial::Invalid, error)
}
