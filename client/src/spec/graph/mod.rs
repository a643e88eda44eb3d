//! Named steps that depend on each other.

mod file;

use std::collections::{BTreeSet, HashMap};

use kaon_schema::message::Dependency;
use kaon_schema::{InvalidJob, JobId, Range, limits};

use crate::{AgentInfo, Job, OutputFiles, Source, Tasks};

/// Why a graph can't be submitted.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
#[non_exhaustive]
pub enum BadGraph {
    #[error("a graph has 1 to {most} steps, and this has {0}; a step may be an array of any size", most = limits::STEPS)]
    Size(usize),
    #[error("{0:?} can't name a step: {1}")]
    Name(String, InvalidJob),
    #[error("two steps are named {0}; rename one")]
    Twice(String),
    #[error("step {step} depends on {unknown:?}, and there is no such step; {hint}")]
    Unknown { step: String, unknown: String, hint: String },
    #[error("steps depend on each other in a cycle: {}; drop one of these dependencies", .0.join(" → "))]
    Cycle(Vec<String>),
    #[error(
        "step {0} follows step {1} index by index, but their indexes differ: they have {2} and {3} tasks\n  \
         hint: name no tasks in {0}, so that it gets those of {1}, or use `after` in place of `after_each`"
    )]
    Indexes(String, String, u64, u64),
    #[error("no agent is up that meets its conditions; `kaon agents` lists them")]
    NoAgent,
    #[error("step {0}: {1}")]
    Step(String, Box<dyn std::error::Error + Send + Sync>),
}

/// A job within a graph.
#[non_exhaustive]
pub struct Step {
    /// No other step of the graph has it.
    pub name: String,
    /// Its command and its tasks.
    pub job: Job,
    /// Names its tasks, in place of the job. If it names none, the step gets those of the first in `after_each`.
    pub source: Option<Source>,
    /// The steps of which every task must succeed first.
    pub after: Vec<String>,
    /// The steps in which, for each of its tasks, the one of the same index must. They have the same indexes as it.
    pub after_each: Vec<String>,
    /// The steps that must end first, in any way.
    pub after_any: Vec<String>,
}

impl Step {
    /// One that depends on nothing.
    pub fn new(name: impl Into<String>, job: Job) -> Self {
        Self {
            name: name.into(),
            job,
            source: None,
            after: Vec::new(),
            after_each: Vec::new(),
            after_any: Vec::new(),
        }
    }

    fn read_tasks(
        &mut self,
        inherited: Option<Source>,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        if let Some(source) = &mut self.source {
            source.complete(&mut self.job.spec)?;
            if let Some(inherited) = inherited
                && source.is_bare()
            {
                *source = inherited;
            }
            if source.file().is_some_and(|path| path == std::path::Path::new("-")) {
                return Err("a step can't read stdin; name a file".into());
            }
            self.job.read_tasks(source.clone())?;
        }
        Ok(self.job.check()?)
    }

    /// Inputs that aren't counted yet, and the ends of very long arrays, are left for the master to check.
    fn check_follows(&self, other: &Self) -> Result<(), BadGraph> {
        if self.job.tasks.has_auto_batches() || other.job.tasks.has_auto_batches() {
            let why = "batches of size auto have no fixed indexes for `after_each`; give a number of lines";
            return Err(BadGraph::Step(self.name.clone(), why.into()));
        }
        let Some((own, others)) = self.job.tasks.total().zip(other.job.tasks.total()) else { return Ok(()) };
        let [ours, theirs] = [self, other].map(|step| step.job.tasks.indexes());
        let first = |ranges: Vec<Range>| ranges.into_iter().flatten().take(own.min(1 << 16) as usize);
        match own == others && (ours == theirs || first(ours).eq(first(theirs))) {
            true => Ok(()),
            false => Err(BadGraph::Indexes(self.name.clone(), other.name.clone(), own, others)),
        }
    }
}

/// Steps that are submitted as one job. It is known to have no cycle.
pub struct Graph {
    pub(crate) steps: Vec<(Step, Vec<Dependency>)>,
}

impl Graph {
    /// Checks the steps, which may come in any order.
    pub fn new(steps: Vec<Step>) -> Result<Self, BadGraph> {
        let outline = Vec::from_iter(
            steps.iter().map(|it| (&*it.name, it.after.iter().chain(&it.after_each).chain(&it.after_any))),
        );
        let order = order(outline)?;
        let places: HashMap<_, _> = order.iter().map(|&at| steps[at].name.clone()).zip(0..).collect();
        let mut steps = Vec::from_iter(steps.into_iter().map(|step| {
            let on =
                |name: &String| Dependency { job: JobId(0), step: places[name], ..Dependency::default() };
            let mut after = Vec::from_iter(step.after.iter().map(on));
            after.extend(step.after_each.iter().map(|name| Dependency { by_index: true, ..on(name) }));
            after.extend(step.after_any.iter().map(|name| Dependency { is_any_end: true, ..on(name) }));
            (step, after)
        }));
        steps.sort_by_cached_key(|(step, _)| places[&step.name]);
        for at in 0..steps.len() {
            let first = steps[at]
                .1
                .iter()
                .find(|it| it.by_index)
                .and_then(|it| steps[it.step as usize].0.source.clone());
            let step = &mut steps[at].0;
            step.read_tasks(first).map_err(|why| BadGraph::Step(step.name.clone(), why))?;
            let (step, after) = &steps[at];
            let mut followed = after.iter().filter(|it| it.by_index).map(|it| &steps[it.step as usize].0);
            followed.try_for_each(|other| step.check_follows(other))?;
        }
        check_outputs(steps.iter_mut().map(|(step, _)| step).collect())?;
        Ok(Self { steps })
    }

    /// A step for each of these agents that is up and meets the job's conditions. It has that agent's name, and one task.
    /// [`Job::agents_left_out`] names the others.
    pub fn on_each_agent(agents: &[AgentInfo], job: impl Fn() -> Job) -> Result<Self, BadGraph> {
        let steps = Vec::from_iter(
            Job::on_each_agent(agents, job).into_iter().map(|(name, job)| Step::new(name, job)),
        );
        if let [first, _, ..] = &steps[..] {
            first.job.check_for_each_agent().map_err(|why| BadGraph::Step(first.name.clone(), why.into()))?;
        }
        if steps.is_empty() { Err(BadGraph::NoAgent) } else { Self::new(steps) }
    }

    /// Each comes after those that it depends on.
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter().map(|(step, _)| step)
    }

    /// The same, by value.
    pub fn into_steps(self) -> impl Iterator<Item = Step> {
        self.steps.into_iter().map(|(step, _)| step)
    }
}

fn check_outputs(mut steps: Vec<&mut Step>) -> Result<(), BadGraph> {
    // An array that is too long to list can be compared only with what is added after it.
    let array_size = |tasks: &Tasks| tasks.total().filter(|_| matches!(tasks, Tasks::Ranges(_)));
    steps.sort_by_cached_key(|step| std::cmp::Reverse(array_size(&step.job.tasks)));
    let mut files = OutputFiles::default();
    steps.into_iter().try_for_each(|Step { name, job, .. }| {
        files.add(job, &format!("step {name}")).map_err(|why| BadGraph::Step(name.clone(), why.into()))
    })
}

/// Sorts steps topologically, given each one's name and dependencies. Returns their positions; ties keep their order.
fn order<'a>(steps: Vec<(&'a str, impl Iterator<Item = &'a String>)>) -> Result<Vec<usize>, BadGraph> {
    if !(1..=limits::STEPS).contains(&steps.len()) {
        return Err(BadGraph::Size(steps.len()));
    }
    let (names, mut places) = (Vec::from_iter(steps.iter().map(|step| step.0)), HashMap::new());
    for (at, &name) in names.iter().enumerate() {
        kaon_schema::check_step_name(name).map_err(|error| BadGraph::Name(name.into(), error))?;
        if places.insert(name, at).is_some() {
            return Err(BadGraph::Twice(name.into()));
        }
    }
    let (mut unmet, mut dependents) = (Vec::new(), vec![Vec::new(); names.len()]);
    for (at, (step, after)) in steps.into_iter().enumerate() {
        let place = |name: &String| places.get(&**name).copied().ok_or_else(|| unknown(step, name, &names));
        unmet.push(after.map(place).collect::<Result<BTreeSet<_>, _>>()?);
        for &other in &unmet[at] {
            dependents[other].push(at);
        }
    }
    let (mut ready, mut order) =
        (BTreeSet::from_iter((0..names.len()).filter(|&at| unmet[at].is_empty())), Vec::new());
    while let Some(at) = ready.pop_first() {
        order.push(at);
        ready.extend(
            dependents[at].iter().filter(|&&other| unmet[other].remove(&at) && unmet[other].is_empty()),
        );
    }
    // Whatever is left depends on something that is left, so a walk among those steps reaches a cycle.
    let Some(start) = unmet.iter().position(|after| !after.is_empty()) else { return Ok(order) };
    let next = |&at: &usize| unmet[at].first().copied();
    let walk = std::iter::successors(Some(start), next);
    let within = walk.take(names.len() + 1).last().unwrap_or(start);
    let rest = std::iter::successors(next(&within), next).take_while(|&at| at != within);
    let mut cycle = Vec::from_iter([within].into_iter().chain(rest));
    let first = (0..cycle.len()).min_by_key(|&at| cycle[at]).unwrap_or(0);
    cycle.rotate_left(first);
    Err(BadGraph::Cycle(cycle.iter().chain(&cycle[..1]).map(|&at| names[at].into()).collect()))
}

fn unknown(step: &str, unknown: &str, names: &[&str]) -> BadGraph {
    BadGraph::Unknown { step: step.into(), unknown: unknown.into(), hint: choices(unknown, names) }
}

/// The hint for a name that is none of these.
pub(crate) fn choices(unknown: &str, names: &[&str]) -> String {
    let distance = |name: &&&str| {
        strsim::damerau_levenshtein(&name.to_lowercase(), &format!("{unknown:.200}").to_lowercase())
    };
    match names.iter().min_by_key(distance).filter(|name| distance(name) <= 2) {
        Some(name) => format!("did you mean {name}?"),
        None => format!("the steps are {:.300}", names.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn steps_are_ordered_or_a_real_cycle_is_named(edges in prop::collection::vec((0..7usize, 0..7usize), 0..9)) {
            let names = Vec::from_iter((0..7).map(|at| at.to_string()));
            let after = |at| edges.iter().filter(move |edge| edge.0 == at).map(|edge| &names[edge.1]);
            match order((0..7).map(|at| (&*names[at], after(at))).collect()) {
                Ok(order) => {
                    let place = |step| order.iter().position(|&it| it == step).unwrap();
                    prop_assert_eq!(BTreeSet::from_iter(order.iter().copied()), (0..7).collect());
                    prop_assert!(edges.iter().all(|&(step, first)| place(first) < place(step)));
                }
                Err(BadGraph::Cycle(cycle)) => {
                    prop_assert!(cycle.len() > 1 && cycle.first() == cycle.last());
                    prop_assert!(cycle.windows(2).all(|it| edges.contains(&(it[0].parse().unwrap(), it[1].parse().unwrap()))));
                }
                Err(other) => panic!("{other}"),
            }
        }
    }
}
