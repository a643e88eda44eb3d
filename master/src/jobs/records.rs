//! Every detached job, twice: as the master has decided, and as the store has it, which is all that clients are shown.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Instant;

use kaon_runtime::ConnId;
use kaon_schema::message::AskJob;
use kaon_schema::{JobId, Outcome, Report, TaskState};

use super::gates::{Dependents, Event};
use super::job::{Job, State};
use super::marks::{Mark, Marks, PAGE};
use super::positions::Positions;
use crate::journal::Journal;
use crate::store::rows::{Description, End, Kind, Part, Standing};
use crate::store::{LoadedJob, StoreError, Write};

/// The most results in one row, so that reading one takes little time.
const RESULTS_PER_ROW: usize = 1024;

/// What one commit changes of one job.
#[derive(Default)]
struct Changes {
    marks: Vec<(Range<u64>, Mark)>,
    standing: Option<Standing>,
}

#[derive(Default)]
pub(crate) struct Records {
    pub jobs: BTreeMap<JobId, Job>,
    /// With their owner's first, as in the next. Each is also here with no name. Steps are in none of these three.
    by_name: BTreeSet<([String; 2], JobId)>,
    by_key: HashMap<[String; 2], JobId>,
    /// By the time of their end.
    pub ended: BTreeSet<(u64, JobId)>,
    /// How many those are, with their steps.
    pub ended_count: usize,
    pub dependents: Dependents,
    pub journal: Journal,
    /// The changes for the next commit, and those of the one that is under way or has failed.
    unwritten: BTreeMap<JobId, Changes>,
    written: Vec<(JobId, Changes)>,
    /// The number of the last result: decided, written and stored. It is also where versions are counted from.
    numbers: [u64; 3],
    last_version: u64,
    /// No id up to this is used again.
    last_forgotten: u64,
}

impl Records {
    /// Numbers are counted from `base`, which no earlier start has reached.
    pub fn load(jobs: BTreeMap<JobId, LoadedJob>, last_job: u64, base: u64) -> Result<Self, JobId> {
        let mut records =
            Self { numbers: [base; 3], last_version: base, last_forgotten: last_job, ..Self::default() };
        for (id, LoadedJob { description, standing, pages }) in jobs {
            let positions = Positions::new(&description.ranges)
                .ok()
                .filter(|_| standing.policy().check().is_ok())
                .ok_or(id)?;
            let decided = State { standing, marks: Marks::load(positions.count, &pages).ok_or(id)? };
            if description.graph.is_some_and(|graph| !records.jobs.contains_key(&JobId(graph))) {
                return Err(id);
            }
            let shown = Some(decided.clone());
            records.insert(id, Job { shown, version: base, ..Job::new(description, positions, decided) });
        }
        Ok(records)
    }

    pub fn add(&mut self, id: JobId, description: Description, positions: Positions, standing: Standing) {
        self.journal.write(Part::Description(description.clone()).put(id));
        let decided = State { standing, marks: Marks::new(positions.count) };
        self.insert(id, Job::new(description, positions, decided));
        self.change_standing(id, |_| {});
    }

    /// A job that clients may know of.
    pub fn shown(&self, id: JobId) -> Option<(&Job, &State)> {
        self.jobs.get(&id).and_then(|job| Some((job, job.shown.as_ref()?)))
    }

    pub fn find(&self, ask: &AskJob, caller: &str) -> Option<JobId> {
        let is_shown = |id: &JobId| self.shown(*id).is_some();
        match ask.job.0 {
            0 if ask.is_anyones && ask.name.is_empty() => {
                self.jobs.iter().filter(|(_, job)| job.graph().is_none()).map(|(&id, _)| id).rfind(is_shown)
            }
            0 => self.named(caller, &ask.name).rfind(is_shown),
            _ => Some(ask.job).filter(is_shown),
        }
    }

    /// A user's jobs of a name, or with none all of them. Oldest first.
    pub fn named(&self, owner: &str, name: &str) -> impl DoubleEndedIterator<Item = JobId> {
        let key = [owner, name].map(String::from);
        self.by_name.range((key.clone(), JobId(0))..=(key, JobId(u64::MAX))).map(|it| it.1)
    }

    pub fn with_key(&self, owner: &str, key: &str) -> Option<JobId> {
        self.by_key.get(&[owner, key].map(String::from)).copied()
    }

    pub fn last_stored_result(&self) -> u64 {
        self.numbers[2]
    }

    /// Whether a job has succeeded, if it has ended. One that was forgotten holds nothing back.
    pub fn success(&self, id: JobId) -> Option<bool> {
        self.jobs.get(&id).map_or(Some(true), |job| job.decided.success())
    }

    /// Whether a job that is not stored yet depends on it, or on a step of it, and so has still to learn how it ended.
    pub fn has_new_dependent(&self, id: JobId) -> bool {
        let steps = self.jobs.get(&id).into_iter().flat_map(|job| job.steps.iter().copied());
        steps.chain([id]).flat_map(|it| self.dependents.of(it)).any(|it| self.shown(it).is_none())
    }

    /// What a sentence calls a job.
    pub fn title(&self, id: JobId) -> String {
        self.jobs.get(&id).map_or_else(|| format!("job {}", id.0), |job| job.title(id))
    }

    pub fn change_standing(&mut self, id: JobId, change: impl FnOnce(&mut Standing)) {
        self.count_end(id, false);
        let Some(job) = self.jobs.get_mut(&id) else { return };
        change(&mut job.decided.standing);
        self.unwritten.entry(id).or_default().standing = Some(job.decided.standing.clone());
        self.count_end(id, true);
    }

    /// Ends a job, and with its last step a graph.
    pub fn end(&mut self, id: JobId, rest: Outcome, message: String, at_us: u64) {
        self.change_standing(id, |standing| standing.end = Some(End { at_us, rest: rest as u8, message }));
        if self.dependents.of(id).next().is_some() {
            self.dependents.events.push((id, Event::Ended));
        }
        let graph = self.jobs.get(&id).and_then(Job::graph).filter(|graph| self.jobs[graph].open_steps == 0);
        let Some(graph) = graph else { return };
        match self.jobs[&graph].steps.iter().find(|&&step| self.success(step) == Some(false)) {
            Some(&step) => {
                self.end(graph, Outcome::Blocked, format!("{} did not succeed", self.title(step)), at_us)
            }
            None => self.end(graph, Outcome::Skipped, String::new(), at_us),
        }
    }

    /// Marks tasks by position.
    pub fn mark(&mut self, id: JobId, marks: impl IntoIterator<Item = (Range<u64>, Mark)>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let changes = &mut self.unwritten.entry(id).or_default().marks;
        let first = changes.len();
        for (range, mark) in marks {
            match changes[first..].last_mut().filter(|last| last.0.end == range.start && last.1 == mark) {
                Some(last) => last.0.end = range.end,
                None => changes.push((range, mark)),
            }
        }
        changes[first..].iter().for_each(|(range, mark)| job.decided.marks.set(range.clone(), *mark));
        if self.dependents.by_index_of(id).next().is_some() {
            let successes = changes[first..].iter().filter(|(_, mark)| mark.state == TaskState::Succeeded);
            self.dependents.events.extend(successes.map(|(range, _)| (id, Event::Succeeded(range.clone()))));
        }
    }

    /// Marks tasks by index, given the marks that they have.
    pub fn mark_tasks<T>(
        &mut self,
        id: JobId,
        tasks: impl Iterator<Item = (u64, T)>,
        mark: impl Fn(T, &dyn Fn() -> Mark) -> Mark,
    ) {
        let Some(job) = self.jobs.get(&id) else { return };
        let placed = tasks.filter_map(|(index, task)| Some((job.positions.of(index)?, task)));
        let mut marks: Vec<_> =
            placed.map(|(at, task)| (at..at + 1, mark(task, &|| job.decided.marks.get(at)))).collect();
        marks.sort_unstable_by_key(|(range, _)| range.start);
        self.mark(id, marks);
    }

    pub fn add_results(&mut self, job: JobId, agent: &str, mut reports: Vec<Report>) {
        self.mark_tasks(job, reports.iter().map(|report| (report.index, report)), |report, _| {
            Mark::ended(report)
        });
        while !reports.is_empty() {
            let later = reports.split_off(reports.len().min(RESULTS_PER_ROW));
            self.numbers[0] += reports.len() as u64;
            let (number, reports) = (self.numbers[0], std::mem::replace(&mut reports, later));
            self.journal.write(Write::Results { job, number, agent: agent.to_owned(), reports });
        }
    }

    /// For anything else that belongs to a job, and gives it a new version.
    pub fn write(&mut self, job: JobId, write: Write) {
        self.unwritten.entry(job).or_default();
        self.journal.write(write);
    }

    /// Also for those whose inputs were still coming. A graph takes its steps along.
    pub fn forget(&mut self, ids: impl IntoIterator<Item = JobId>) {
        let steps = |id| self.jobs.get(&id).into_iter().flat_map(|job| job.steps.iter().copied());
        let ids = BTreeSet::from_iter(ids.into_iter().flat_map(|id| steps(id).chain([id])));
        let Some(&highest) = ids.last() else { return };
        self.journal.drop_writes(&ids);
        self.retire(highest);
        for id in ids {
            self.count_end(id, false);
            if let Some(Job { description, .. }) = self.jobs.remove(&id) {
                self.dependents.remove(id, &description.after);
                let owners = |text: String| [description.owner.0.clone(), text];
                self.by_key.remove(&owners(description.key));
                [description.name, String::new()]
                    .into_iter()
                    .for_each(|name| _ = self.by_name.remove(&(owners(name), id)));
            }
            self.unwritten.remove(&id);
            self.journal.write(Write::Forget(id));
        }
    }

    /// Sees to it that no later start gives this id again.
    pub fn retire(&mut self, id: JobId) {
        self.last_forgotten = self.last_forgotten.max(id.0);
        self.journal.write(Write::Row(None, Kind::LastJob.put(&[], &self.last_forgotten)));
    }

    /// Ends a turn, and gives the next commit if it is time for one.
    pub fn cut(&mut self, now: Instant) -> Option<Vec<Write>> {
        if self.journal.may_commit(now) {
            for (id, changes) in std::mem::take(&mut self.unwritten) {
                let Some(job) = self.jobs.get(&id) else { continue };
                let pages: BTreeSet<u64> =
                    changes.marks.iter().flat_map(|(it, _)| it.start / PAGE..it.end.div_ceil(PAGE)).collect();
                let pages = pages
                    .into_iter()
                    .map(|page| Kind::Marks.put(&[id.0, page], &job.decided.marks.page(page)));
                let standing = changes.standing.clone().map(|standing| Part::Standing(standing).put(id));
                pages
                    .map(|page| Write::Row(Some(id), page))
                    .chain(standing)
                    .for_each(|write| self.journal.write(write));
                self.written.push((id, changes));
            }
            self.numbers[1] = self.numbers[0];
        }
        self.journal.cut(!self.unwritten.is_empty(), now)
    }

    /// Returns the jobs whose standing has changed.
    pub fn on_committed(&mut self) -> Vec<JobId> {
        self.journal.on_committed();
        (self.numbers[2], self.last_version) = (self.numbers[1], self.last_version + 1);
        let mut changed = Vec::new();
        for (id, Changes { marks, standing }) in self.written.drain(..) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            job.version = self.last_version;
            if let Some(standing) = standing {
                let marks =
                    job.shown.take().map_or_else(|| Marks::new(job.positions.count), |shown| shown.marks);
                job.shown = Some(State { standing, marks });
                changed.push(id);
            }
            job.shown.iter_mut().for_each(|shown| {
                marks.iter().for_each(|(range, mark)| shown.marks.set(range.clone(), *mark))
            });
            if let Some(graph) = job.graph().and_then(|graph| self.jobs.get_mut(&graph)) {
                graph.version = self.last_version;
            }
        }
        changed
    }

    /// Drops the jobs that were never stored. Returns the clients that were waiting.
    pub fn on_failed(&mut self, writes: Vec<Write>, error: StoreError, now: Instant) -> Vec<ConnId> {
        let clients = self.journal.on_failed(writes, error, now);
        let touched = self.written.iter().map(|(id, _)| id).chain(self.unwritten.keys());
        let unstored = Vec::from_iter(
            touched.copied().filter(|id| self.jobs.get(id).is_some_and(|job| job.shown.is_none())),
        );
        self.forget(unstored);
        clients
    }

    fn insert(&mut self, id: JobId, job: Job) {
        let Description { name, key, owner, after, .. } = &job.description;
        self.dependents.add(id, after);
        if let Some(graph) = job.graph() {
            self.count_end(graph, false);
            self.jobs.entry(graph).and_modify(|graph| {
                graph.steps.push(id);
                graph.open_steps += 1;
            });
            self.count_end(graph, true);
        } else {
            let owners = |text: &str| [&owner.0, text].map(String::from);
            self.by_name.extend([(owners(name), id), (owners(""), id)]);
            self.by_key.extend((!key.is_empty()).then(|| (owners(key), id)));
        }
        self.jobs.insert(id, job);
        self.count_end(id, true);
    }

    /// Counts a job that has ended as such, or takes that back.
    fn count_end(&mut self, id: JobId, counts: bool) {
        let Some(job) = self.jobs.get(&id) else { return };
        let Some(End { at_us, .. }) = job.decided.standing.end else { return };
        match (job.graph(), counts) {
            (Some(graph), true) => _ = self.jobs.entry(graph).and_modify(|graph| graph.open_steps -= 1),
            (Some(graph), false) => _ = self.jobs.entry(graph).and_modify(|graph| graph.open_steps += 1),
            (None, true) => {
                self.ended.insert((at_us, id));
                self.ended_count += 1 + job.steps.len();
            }
            (None, false) => {
                self.ended.remove(&(at_us, id));
                self.ended_count -= 1 + job.steps.len();
            }
        }
    }
}
