//! Lists the jobs that match a filter. One request looks at a bounded number of jobs, and says where it has stopped.

use kaon_schema::JobId;
use kaon_schema::message::{JobList, JobState, ListJobs};

use super::view::{JOBS_PER_SEARCH, JobView, STEPS_PER_JOB};
use crate::jobs::job::DetachedJob;

const JOBS_PER_LIST: usize = 512;

pub(super) fn list(view: JobView<'_>, ask: &ListJobs, now_us: u64) -> JobList {
    let all = &view.records.jobs;
    let first = JobId(ask.after.0.saturating_add(1));
    let end = if ask.before == JobId(0) { JobId(u64::MAX) } else { ask.before }.max(first);
    let filter = JobFilter { ask, now_us, search: ask.search.to_ascii_lowercase(), lowercase: String::new() };
    if ask.graph != JobId(0) {
        let steps = all.get(&ask.graph).map_or(&[][..], |graph| &graph.steps);
        let steps = steps.iter().filter(|step| (first..end).contains(step));
        return search(view, steps.filter_map(|step| all.get_key_value(step)), filter);
    }
    search(view, all.range(first..end), filter)
}

fn search<'a>(
    view: JobView<'_>,
    mut candidates: impl DoubleEndedIterator<Item = (&'a JobId, &'a DetachedJob)>,
    mut filter: JobFilter<'_>,
) -> JobList {
    let ListJobs { limit, newest_first, .. } = *filter.ask;
    let (mut jobs, mut cost, mut looked_at) = (Vec::new(), 0, 0);
    while let Some((&id, job)) = if newest_first { candidates.next_back() } else { candidates.next() } {
        looked_at += 1;
        if filter.may_match(job) {
            cost += 1 + job.steps.len() / STEPS_PER_JOB;
            jobs.extend(view.info(id).ok().filter(|info| filter.takes(info.state)));
        }
        if cost >= JOBS_PER_LIST
            || looked_at == JOBS_PER_SEARCH
            || (limit > 0 && jobs.len() == limit as usize)
        {
            return JobList { jobs, last: false, next: id };
        }
    }
    JobList { jobs, last: true, next: JobId(0) }
}

struct JobFilter<'a> {
    ask: &'a ListJobs,
    now_us: u64,
    /// In lower case.
    search: String,
    /// Reused for each text that is searched.
    lowercase: String,
}

impl JobFilter<'_> {
    /// It is exact, but can't tell a waiting job from a running one.
    fn may_match(&mut self, job: &DetachedJob) -> bool {
        let (ask, description) = (self.ask, &job.description);
        let Some(stored) = &job.stored else { return false };
        let age_us = self.now_us.saturating_sub(description.submitted_us);
        let is_open_taken = self.takes(JobState::Waiting) || self.takes(JobState::Running);
        job.graph().unwrap_or_default() == ask.graph
            && (ask.user.is_empty() || ask.user == description.owner.0)
            && age_us >= ask.min_age_us
            && (ask.max_age_us == 0 || age_us <= ask.max_age_us)
            && stored.final_state().map_or(is_open_taken, |state| self.takes(state))
            && (self.search.is_empty() || self.is_in(&description.name) || self.is_in(&description.command))
    }

    fn takes(&self, state: JobState) -> bool {
        self.ask.states == 0 || self.ask.states & (1 << state as u32) != 0
    }

    fn is_in(&mut self, text: &str) -> bool {
        text.clone_into(&mut self.lowercase);
        self.lowercase.make_ascii_lowercase();
        self.lowercase.contains(&self.search)
    }
}
