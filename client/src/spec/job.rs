//! A job: a [`TaskSpec`], and which tasks there are. It is checked here, as it becomes the master's `Submit`.

use std::ffi::OsString;
use std::ops::{Deref, DerefMut};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kaon_schema::message::{AgentInfo, AgentState, Submit};
use kaon_schema::{Constraint, Filler, InvalidJob, Range, Resources};

use super::process::environment;
use super::{BadJob, InputKind, TaskSpec, Tasks, files, warnings};

/// Tasks that run one command. It dereferences to its [`TaskSpec`], so `job.env` is `job.spec.env`.
#[non_exhaustive]
pub struct Job {
    /// What each task runs, and what it needs.
    pub spec: TaskSpec,
    /// Which tasks there are. By default, one.
    pub tasks: Tasks,
    /// The stdin of an attached job's only task. By default its stdin is empty. The descriptor is left just after the
    /// bytes that the task has read.
    pub stdin: Option<OwnedFd>,
    /// A pipe for an attached job's only task to write its stdout to. It is used where that is possible: on an embedded
    /// cluster, for a task that can't run again or that has retries. Each attempt is then announced by an empty chunk, and
    /// starts at the next [`wait`](crate::Run::wait). Otherwise the output comes as events.
    pub stdout_pipe: Option<OwnedFd>,
    /// The indexes of the tasks whose `{#}` is 1, 2 and so on. By default, those of `tasks`.
    pub numbering: Option<Vec<Range>>,
    /// Whether output comes as it is written. Otherwise a small output comes with the task's result, which is cheaper.
    pub live: bool,
    /// Whether a task's stderr goes into its stdout, in the order of writing, as with `2>&1`.
    pub merges_stderr: bool,
    /// How many tasks may be issued beyond those that the caller has [dealt with](crate::Run::advance).
    pub most_ahead: Option<u64>,
    /// Whether this process sends the tasks straight to the agents. The master then only grants it leases.
    pub direct: bool,
    /// Whether results have their [stages](crate::trace). By default they do, unless `KAON_NO_TRACE` is 1.
    pub traced: bool,
    /// What `kaon ps` calls an attached job or a pool.
    pub name: Option<String>,
    /// What listings show in place of its command.
    pub shown_command: Option<String>,
}

impl Deref for Job {
    type Target = TaskSpec;

    fn deref(&self) -> &TaskSpec {
        &self.spec
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut TaskSpec {
        &mut self.spec
    }
}

impl Job {
    /// One cpu.
    pub const DEFAULT_NEEDS: Resources = TaskSpec::DEFAULT_NEEDS;

    /// One task that runs this command, in this process's directory and environment.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self::from_spec(TaskSpec::new(command), Tasks::count(1))
    }

    /// These tasks, each as the spec describes it.
    pub fn from_spec(spec: TaskSpec, tasks: Tasks) -> Self {
        let traced = std::env::var_os("KAON_NO_TRACE").is_none_or(|value| value != "1");
        Self {
            spec,
            tasks,
            stdin: None,
            stdout_pipe: None,
            numbering: None,
            live: false,
            merges_stderr: false,
            most_ahead: None,
            direct: false,
            traced,
            name: None,
            shown_command: None,
        }
    }

    /// Makes a job of one task for each agent that is up and meets the conditions of `job`, and gives it with the
    /// agent's name. The tasks are indexed in that order.
    pub fn on_each_agent(agents: &[AgentInfo], job: impl Fn() -> Self) -> Vec<(String, Self)> {
        let on = job().spec.on;
        let fitting = agents.iter().filter(|agent| agent.state == AgentState::Up && agent.meets(&on));
        let mut jobs = Vec::new();
        for (index, agent) in (0..).zip(fitting) {
            let mut job = job();
            job.on = vec![Constraint { label: format!("name={}", agent.name), negated: false }];
            job.tasks = Tasks::Ranges(vec![Range { first: index, step: 1, count: 1 }]);
            job.numbering = Some(Vec::new());
            jobs.push((agent.name.clone(), job));
        }
        jobs
    }

    /// Refuses the settings that can't hold across the jobs of [`on_each_agent`](Self::on_each_agent).
    pub fn check_for_each_agent(&self) -> Result<(), BadJob> {
        let template = self.spec.template(&InputKind::Nothing)?;
        let names_agent =
            |word: &kaon_schema::Word| word.holes.iter().any(|hole| hole.filler == Filler::Index);
        Err(BadJob::Conflict(if !template.returns.iter().all(names_agent) {
            "each agent's task could return the same file\n  hint: put {index} in the path of --return"
        } else if self.fail_fast || self.delay.is_some() || template.has_slot_numbers() {
            "each agent's task is a job of its own, so --fail-fast, --delay and {%} would have no effect; drop them"
        } else {
            return Ok(());
        }))
    }

    /// A warning for each agent that meets the conditions, and that [`on_each_agent`](Self::on_each_agent) leaves out.
    pub fn agents_left_out(agents: &[AgentInfo], on: &[Constraint]) -> Vec<String> {
        let absent = agents.iter().filter(|agent| agent.state != AgentState::Up && agent.meets(on));
        absent
            .map(|agent| {
                format!("agent {} is left out, because it is {}", agent.name, crate::json::agent_state(agent))
            })
            .collect()
    }

    /// Checks the job without a cluster.
    pub fn check(&self) -> Result<(), BadJob> {
        self.to_submit().map(drop)
    }

    /// The master makes the same checks of the template and the policy again.
    pub(crate) fn to_submit(&self) -> Result<Submit, BadJob> {
        let (ranges, streamed, input_kind) = match &self.tasks {
            Tasks::Ranges(ranges) => (ranges.clone(), false, &InputKind::Nothing),
            Tasks::Inputs(inputs) => (inputs.indexes.clone(), true, &inputs.input_kind),
        };
        let policy = self.spec.policy();
        let mut template = self.spec.template(input_kind)?;
        template.live |= self.live;
        if template.has_hole(Filler::Number) || template.has_task_files {
            let own = if streamed { Vec::new() } else { ranges.clone() };
            template.numbering = self.numbering.clone().unwrap_or(own);
        }
        template.merges_stderr = self.merges_stderr;
        template.untraced = !self.traced;
        kaon_schema::count_tasks(&ranges)?;
        let total = self.tasks.total();
        if total != Some(1) {
            environment::limit_threads(&mut template, policy.needs.milli_cpus);
        }
        template.check_for_job(&policy)?;
        if self.stdin.is_some() && total != Some(1) {
            return Err(InvalidJob::Stdin.into());
        }
        warnings::check_output_paths(&template, total)?;
        files::check_returns(&template, total)?;
        if matches!(input_kind, InputKind::Line | InputKind::Arguments(_) | InputKind::Batch)
            && self.command.is_empty()
            && template.input_holes() == 0
        {
            return Err(BadJob::UnusedInput);
        }
        let horizon = self.most_ahead.map(|most| most.max(1));
        let name = self.name.clone().unwrap_or_default();
        let command = self.shown_command.clone().unwrap_or_else(|| crate::shown::command(&self.spec));
        Ok(Submit {
            template: Arc::new(template),
            policy,
            ranges,
            streamed,
            horizon,
            name,
            command,
            ..Submit::default()
        })
    }

    /// The same for a pool: the command is an executor, and the tasks are the calls to come. [`TaskSpec::for_executors`]
    /// completes it.
    pub(crate) fn to_submit_for_calls(&self, is_embedded: bool) -> Result<Submit, BadJob> {
        if matches!(self.tasks, Tasks::Inputs(_)) {
            return Err(BadJob::PoolWithInputs);
        }
        if self.at_most_once {
            return Err(BadJob::PoolAtMostOnce);
        }
        let mut submit = Submit { streamed: true, horizon: None, ..self.to_submit()? };
        if self.stdin.is_some() {
            return Err(InvalidJob::Stdin.into());
        }
        let template = Arc::make_mut(&mut submit.template);
        template.executor = true;
        self.inheritance().add_to(template, is_embedded);
        Ok(submit)
    }
}

impl TaskSpec {
    /// A pool's job, with this spec's needs, conditions, timeout and retries.
    pub(crate) fn for_executors(&self, pool: &Submit) -> Result<Submit, BadJob> {
        let mut submit = Submit { policy: self.policy(), ..pool.clone() };
        let template = Arc::make_mut(&mut submit.template);
        template.on = self.on.clone();
        template.timeout_us = self.timeout.map(super::values::micros);
        environment::limit_threads(template, submit.policy.needs.milli_cpus);
        template.check_for_job(&submit.policy)?;
        Ok(submit)
    }
}
