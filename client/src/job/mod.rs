//! Describing a job, and turning the description into what the master takes.

mod command;
mod container;
mod environment;
mod error;
mod inheritance;
mod names;
mod outputs;
mod pitfalls;
mod placeholders;
mod preview;
mod remainder;
mod shell;
mod source;
mod tasks;

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kaon_schema::message::{AgentInfo, AgentState, Submit};
use kaon_schema::{InvalidJob, MilliCpus, Policy, Range, Resources, Template};

pub use self::container::Volume;
pub(crate) use self::container::image_name;
pub use self::environment::Variable;
pub use self::error::BadJob;
pub(crate) use self::inheritance::Inheritance;
pub use self::names::fold as fold_name;
pub use self::outputs::OutputFiles;
pub(crate) use self::outputs::StreamedOutputs;
use self::placeholders::Scope;
pub use self::preview::Preview;
pub use self::shell::{Dialect, ScriptBinder, shell_operator};
pub use self::source::{Param, Source};
pub use self::tasks::{Inputs, Tasks};
use crate::client::Door;
use crate::values::micros;

/// A command, and how to run it. `{index}`, `{}` in a job with lines and `{NAME}` in one with named inputs are
/// placeholders in `command`, `env`, `cwd`, `stdout` and `stderr`.
#[non_exhaustive]
pub struct Job {
    /// The program and its arguments. With inputs and no placeholder, the input is the last argument. With an
    /// image it goes to the image's entrypoint, unless it is a script, and an empty one is the image's own.
    pub command: Vec<OsString>,
    /// Whether the command, joined by spaces, is a script for `sh`. One simple command gets the input in the same way.
    pub shell: bool,
    /// One task by default.
    pub tasks: Tasks,
    /// What each task needs. One cpu by default.
    pub needs: Resources,
    /// Variables on top of those that are inherited. The last of a name counts.
    pub env: Vec<Variable>,
    /// Whether tasks inherit none of this process's variables.
    pub clean_env: bool,
    /// Where tasks start, relative to this process's directory, or to the image's.
    pub cwd: Option<PathBuf>,
    /// What the one task of an attached job reads as its stdin, which is otherwise empty. It is left just behind what
    /// the task has read.
    pub stdin: Option<OwnedFd>,
    /// A file on the agent that gets each task's output, in place of its result. It is relative to where the task starts.
    /// Each task needs a file [of its own](OutputFiles).
    pub stdout: Option<PathBuf>,
    /// As `stdout`.
    pub stderr: Option<PathBuf>,
    /// Files and folders that are copied once to each agent, into a scratch folder where the tasks start.
    pub send: Vec<PathBuf>,
    /// Each task runs in a container of this image, and inherits neither variables nor a directory.
    pub image: Option<String>,
    /// What those containers see of their host.
    pub volumes: Vec<Volume>,
    /// How many free ports each task gets, as `PORT0` and so on.
    pub ports: u32,
    /// The most processes and threads in one task.
    pub pids: Option<u32>,
    /// Whether tasks run in what others reserve and don't use, and are evicted and run again when that is wanted.
    pub revocable: bool,
    /// Whether tasks are evicted, and run again, for a user who has less than their share.
    pub preemptible: bool,
    /// Of one user's jobs, those with the highest go first. It is 0 by default.
    pub priority: i32,
    /// The longest that one attempt may run.
    pub timeout: Option<Duration>,
    /// How long a task that is ended has from SIGTERM to SIGKILL. A second by default.
    pub kill_grace: Option<Duration>,
    /// Further attempts after a failed one.
    pub retries: u32,
    /// Whether a task whose agent is lost ends so, and never runs again.
    pub at_most_once: bool,
    /// After this many final failures, running tasks finish and the rest are skipped.
    pub max_failures: Option<u64>,
    /// The most tasks at once.
    pub max_running: Option<u32>,
    /// Whether output comes as it is written. Otherwise a little of it waits for the task's end, which is cheaper.
    pub live: bool,
    /// How many tasks may be issued beyond those that the caller has [dealt with](crate::Run::advance).
    pub most_ahead: Option<u64>,
    /// Whether this process schedules the tasks, straight to the agents, and the master only leases them.
    pub direct: bool,
    /// What its agents must meet.
    pub on: Vec<crate::Constraint>,
    /// Whether each task has whole physical cores to itself: one for each of its cpus, rounded up.
    pub exclusive: bool,
    /// Whether its results have their [stages](crate::trace). They do, unless `KAON_NO_TRACE` is 1.
    pub traced: bool,
}

impl Job {
    /// One cpu.
    pub const DEFAULT_NEEDS: Resources = Resources::new(MilliCpus::whole(1), 0);

    /// One task that runs this command, in this process's directory and environment.
    pub fn new(command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            command: command.into_iter().map(Into::into).collect(),
            shell: false,
            tasks: Tasks::count(1),
            needs: Self::DEFAULT_NEEDS,
            env: Vec::new(),
            clean_env: false,
            cwd: None,
            stdin: None,
            stdout: None,
            stderr: None,
            send: Vec::new(),
            image: None,
            volumes: Vec::new(),
            ports: 0,
            pids: None,
            revocable: false,
            preemptible: false,
            priority: 0,
            timeout: None,
            kill_grace: None,
            retries: 0,
            at_most_once: false,
            max_failures: None,
            max_running: None,
            live: false,
            most_ahead: None,
            direct: false,
            on: Vec::new(),
            exclusive: false,
            traced: std::env::var_os("KAON_NO_TRACE").is_none_or(|value| value != "1"),
        }
    }

    /// For each of these agents that is up and meets the conditions of `job`: its name, and a job of one task for it
    /// alone. The tasks are indexed in that order.
    pub fn on_each_agent(agents: &[AgentInfo], job: impl Fn() -> Self) -> Vec<(String, Self)> {
        let on = job().on;
        let fitting = agents.iter().filter(|agent| agent.state == AgentState::Up && agent.meets(&on));
        let own = |(first, agent): (u64, &AgentInfo)| {
            let on = vec![crate::Constraint { label: format!("name={}", agent.name), negated: false }];
            (
                agent.name.clone(),
                Self { tasks: Tasks::Ranges(vec![Range { first, step: 1, count: 1 }]), on, ..job() },
            )
        };
        (0..).zip(fitting).map(own).collect()
    }

    /// A sentence for each agent that meets the conditions, and that [`on_each_agent`](Self::on_each_agent) leaves out.
    pub fn agents_left_out(agents: &[AgentInfo], on: &[crate::Constraint]) -> Vec<String> {
        let absent = agents.iter().filter(|agent| agent.state != AgentState::Up && agent.meets(on));
        let state = |agent: &AgentInfo| if agent.state == AgentState::Lost { "lost" } else { "draining" };
        absent
            .map(|agent| format!("agent {} is left out, because it is {}", agent.name, state(agent)))
            .collect()
    }

    /// Checks it without a cluster.
    pub fn check(&self) -> Result<(), BadJob> {
        self.to_submit().map(drop)
    }

    pub(crate) fn to_submit(&self) -> Result<Submit, BadJob> {
        let (ranges, streamed, scope) = match &self.tasks {
            Tasks::Ranges(ranges) => (ranges.clone(), false, &Scope::Nothing),
            Tasks::Inputs(inputs) => (inputs.indexes.clone(), true, &inputs.scope),
        };
        let Self { mut needs, retries, max_failures, max_running, at_most_once, priority, .. } = *self;
        if self.exclusive {
            needs.milli_cpus.0 = needs.milli_cpus.0.checked_next_multiple_of(1000).unwrap_or(u64::MAX);
        }
        let (mut template, policy) = (
            self.template(scope)?,
            Policy { needs, retries, max_failures, max_running, at_most_once, priority },
        );
        kaon_schema::count_tasks(&ranges)?;
        if self.tasks.total() != Some(1) {
            environment::limit_threads(&mut template, policy.needs.milli_cpus);
        }
        template.check_for_job(&policy)?;
        if self.stdin.is_some() && self.tasks.total() != Some(1) {
            return Err(InvalidJob::Stdin.into());
        }
        pitfalls::check_outputs(&template, self.tasks.total())?;
        if matches!(scope, Scope::Line) && self.command.is_empty() && template.input_holes() == 0 {
            return Err(BadJob::UnusedInput);
        }
        let horizon = self.most_ahead.map(|most| most.max(1));
        Ok(Submit { template: Arc::new(template), policy, ranges, streamed, horizon, detach: None })
    }

    /// For a job whose command is an executor, and whose tasks are the calls to come.
    pub(crate) fn to_submit_for_calls(&self, cluster: &Door) -> Result<Submit, BadJob> {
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
        self.inheritance().add_to(template, cluster);
        environment::limit_threads(template, submit.policy.needs.milli_cpus);
        submit.template.check()?;
        Ok(submit)
    }

    pub(crate) fn inheritance(&self) -> Inheritance {
        match (&self.image, self.clean_env) {
            (Some(_), _) => Inheritance::Nothing,
            (None, true) => Inheritance::Attributes,
            (None, false) => Inheritance::AttributesAndVariables,
        }
    }

    fn template(&self, scope: &Scope) -> Result<Template, BadJob> {
        let cwd = self.cwd.as_ref().map_or(&[][..], |cwd| cwd.as_os_str().as_bytes());
        let cwd = placeholders::parse(cwd, scope)?;
        let container = container::of(self)?;
        let base_dir = match std::env::current_dir() {
            _ if container.is_some() => Vec::new(),
            Ok(dir) => dir.into_os_string().into_vec(),
            Err(_) if cwd.text.starts_with(b"/") => Vec::new(),
            Err(error) => return Err(BadJob::NoDirectory(error)),
        };
        let mut env = environment::own(&self.env, scope)?;
        let (argv, values) = command::argv(self, scope, &env)?;
        env.extend(values);
        let inherits = self.inheritance() == Inheritance::AttributesAndVariables;
        let inherited_env =
            if inherits { environment::inherited(&env, &base_dir, self.cwd.is_some()) } else { Vec::new() };
        let path = |path: &Option<PathBuf>| {
            path.as_ref().map(|path| placeholders::parse(path.as_os_str().as_bytes(), scope)).transpose()
        };
        Ok(Template {
            argv,
            inherited_env,
            env,
            base_dir,
            cwd,
            timeout_us: self.timeout.map(micros),
            grace_us: self.kill_grace.map(micros),
            live: self.live,
            container,
            ports: self.ports,
            pids: self.pids,
            revocable: self.revocable,
            preemptible: self.preemptible,
            untraced: !self.traced,
            exclusive: self.exclusive,
            on: self.on.clone(),
            has_named_inputs: matches!(scope, Scope::Row(_)),
            stdout_path: path(&self.stdout)?,
            stderr_path: path(&self.stderr)?,
            ..Template::default()
        })
    }
}
