//! The flags that describe tasks, and the job that they make.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::{Constraint, Job, MilliCpus, Named, Param, Range, Resources, Tasks, Variable, Volume};

use crate::failure::Failure;
use crate::flags::values;
use crate::output::sink;

#[derive(Bpaf)]
pub struct Flags {
    #[bpaf(external)]
    source: Source,
    #[bpaf(external)]
    launch: Launch,
    #[bpaf(external)]
    each: Each,
    /// Print each task's command, and run nothing
    #[bpaf(long)]
    pub dry_run: bool,
}

/// Which tasks (without one of these, a single task):
#[derive(Bpaf, Default, PartialEq)]
struct Source {
    /// N tasks, with indexes from 0
    #[bpaf(long, argument::<String>("N"), parse(values::count), optional)]
    count: Option<u64>,
    /// Tasks with these indexes, such as 1-100:2,200
    #[bpaf(long, argument::<String>("LIST"), parse(values::ranges), optional)]
    array: Option<Vec<Range>>,
    /// A task for each non-empty line; - is stdin
    #[bpaf(long, argument("FILE"))]
    lines: Option<PathBuf>,
    /// Split --lines on NUL, as find -print0 writes
    #[bpaf(short('0'), long("null"))]
    nul: bool,
    /// A task for each row under the header, with {COLUMN} as a placeholder
    #[bpaf(long, argument("FILE"))]
    csv: Option<PathBuf>,
    /// A task for each JSON object, one on each line, with {KEY} as a placeholder
    #[bpaf(long, argument("FILE"))]
    jsonl: Option<PathBuf>,
    /// A task for each value, as {NAME}; repeatable, and crossed with the others and with one of the flags above
    #[bpaf(long("param"), argument("NAME=a,b,c"), many)]
    params: Vec<Param>,
    /// One task on each agent that is up and meets --on
    #[bpaf(long)]
    each_agent: bool,
}

/// What each one gets:
#[derive(Bpaf, Clone, Default, PartialEq)]
pub struct Launch {
    /// The command is one sh script
    #[bpaf(long)]
    shell: bool,
    /// The cpus that it needs, such as 0.5; a weight, not a cap [default: 1, and 0.1 for a service]
    #[bpaf(long, argument("N"))]
    cpus: Option<MilliCpus>,
    /// The most memory that it may use, such as 128MiB
    #[bpaf(long, argument::<String>("SIZE"), parse(values::size), optional)]
    mem: Option<u64>,
    /// The most processes and threads in it
    #[bpaf(long, argument::<String>("N"), parse(values::count), optional)]
    pids: Option<u32>,
    /// So many of a resource that agents offer, such as gpu=1; repeatable
    #[bpaf(long("resource"), argument::<String>("NAME=N"), parse(values::need), many, parse(Named::new))]
    resources: Named,
    /// N free ports, as $PORT0 and so on
    #[bpaf(long, argument::<String>("N"), parse(values::count), fallback(0))]
    ports: u32,
    /// Set a variable, or with K alone forward it; repeatable
    #[bpaf(long, argument::<OsString>("K=V"), map(values::variable), many)]
    env: Vec<Variable>,
    /// Inherit no variables, as a service never does
    #[bpaf(long)]
    clean_env: bool,
    /// Where it starts [default: here; for a service, /; with --image, the image's directory]
    #[bpaf(long, argument("DIR"))]
    cwd: Option<PathBuf>,
    /// Copy this file or folder once to each agent, into a scratch folder where tasks start; repeatable
    #[bpaf(long, argument("PATH"), many)]
    send: Vec<PathBuf>,
    /// Run in a container of this image, whose own command is the default
    #[bpaf(long, argument("REF"))]
    image: Option<String>,
    /// Mount a path of the agent's host in the container; repeatable
    #[bpaf(long("volume"), argument::<OsString>("SRC:DST[:ro]"), parse(values::volume), many)]
    volumes: Vec<Volume>,
    /// Only on agents that meet this: rack=a, rack!=a or name=NODE; repeatable
    #[bpaf(long, argument("K=V"), many)]
    on: Vec<Constraint>,
    /// Of your own jobs or services, those with the highest go first [default: 0]
    #[bpaf(long, argument::<String>("N"), parse(values::priority), fallback(0))]
    priority: i32,
    /// Give each one whole physical cores to itself, one for each of its cpus
    #[bpaf(long)]
    exclusive: bool,
}

/// How they run:
#[derive(Bpaf, Clone, Default, PartialEq)]
struct Each {
    /// Write each task's output to this file on its agent, such as out/{index}.txt
    #[bpaf(long, argument("PATH"))]
    stdout: Option<PathBuf>,
    /// The same for its errors
    #[bpaf(long, argument("PATH"))]
    stderr: Option<PathBuf>,
    /// Run at idle priority in what services reserve and don't use; an evicted task runs again
    #[bpaf(long)]
    revocable: bool,
    /// Let a user who has less than their share evict them; an evicted task runs again
    #[bpaf(long)]
    preemptible: bool,
    /// End an attempt that runs longer, such as 5s
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    timeout: Option<Duration>,
    /// The time from SIGTERM to SIGKILL, when a task is ended [default: 1s]
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    kill_grace: Option<Duration>,
    /// Further attempts at a failed task, on another agent where there is one
    #[bpaf(long, argument::<String>("N"), parse(values::count), fallback(0))]
    retries: u32,
    /// Never run a task twice: if its agent is lost, so is it
    #[bpaf(long)]
    at_most_once: bool,
    /// After N final failures, let running tasks finish and skip the rest
    #[bpaf(long, argument::<String>("N"), parse(values::positive), optional)]
    max_failures: Option<u64>,
    /// The most tasks at once; an embedded cluster also gets N cpus
    #[bpaf(short('j'), long("jobs"), argument::<String>("N"), parse(values::parallelism), optional)]
    max_running: Option<u32>,
}

/// What is known of a job's tasks before it starts.
pub struct Shape {
    /// Whether no flag named any tasks, so that the run stands in for its one command.
    pub is_bare: bool,
    pub total: Option<u64>,
    /// Whether its flags alone make it one task, whatever any file holds.
    pub is_single: bool,
    /// Whether its lines are typed at a terminal.
    pub is_typed: bool,
    /// The indexes in input order.
    pub order: Vec<Range>,
    /// Whether its one task stands for one on each agent.
    pub is_on_each_agent: bool,
    /// Whether they are only to be printed.
    pub is_dry: bool,
}

/// All of a job but its tasks.
pub struct Recipe {
    command: Vec<OsString>,
    launch: Launch,
    each: Each,
}

impl Flags {
    /// Whether none that describes tasks is given.
    pub fn are_defaults(&self) -> bool {
        (&self.source, &self.launch, &self.each) == (&Source::default(), &Launch::default(), &Each::default())
    }

    pub fn max_running(&self) -> Option<u32> {
        self.each.max_running
    }

    /// Also gives what makes more jobs like it. `verb` is the command that has them.
    pub fn into_recipe(self, verb: &str, command: Vec<OsString>) -> Result<(Job, Shape, Recipe), Failure> {
        if command.is_empty() && (self.launch.image.is_none() || self.launch.shell) {
            return Err(Failure::usage("no command is given")
                .hint(format!("put it after --, as in: kaon {verb} -- echo hello")));
        }
        let recipe = Recipe { command, launch: self.launch, each: self.each };
        let mut job = recipe.job(Tasks::count(1));
        let shape = Shape { is_dry: self.dry_run, ..self.source.give_to(&mut job)? };
        job.check().map_err(Failure::usage)?;
        job.warnings().iter().for_each(|warning| sink::warn(warning));
        Ok((job, shape, recipe))
    }
}

impl Recipe {
    pub fn job(&self, tasks: Tasks) -> Job {
        let (mut job, each) =
            (self.launch.clone().into_job(&self.command, Job::DEFAULT_NEEDS), self.each.clone());
        (job.tasks, job.stdout, job.stderr) = (tasks, each.stdout, each.stderr);
        (job.revocable, job.preemptible) = (each.revocable, each.preemptible);
        (job.timeout, job.retries, job.at_most_once) = (each.timeout, each.retries, each.at_most_once);
        (job.max_failures, job.max_running, job.kill_grace) =
            (each.max_failures, each.max_running, each.kill_grace);
        job
    }
}

impl Launch {
    pub fn into_job(self, command: &[OsString], default: Resources) -> Job {
        let mut job = Job::new(command);
        job.needs = Resources {
            milli_cpus: self.cpus.unwrap_or(default.milli_cpus),
            mem_bytes: self.mem.unwrap_or(default.mem_bytes),
            named: self.resources,
        };
        (job.shell, job.env, job.clean_env) = (self.shell, self.env, self.clean_env);
        (job.cwd, job.send, job.image, job.volumes) = (self.cwd, self.send, self.image, self.volumes);
        (job.ports, job.pids, job.exclusive) = (self.ports, self.pids, self.exclusive);
        (job.on, job.priority) = (self.on, self.priority);
        job
    }
}

impl Source {
    fn give_to(self, job: &mut Job) -> Result<Shape, Failure> {
        let mut source = kaon_client::Source::default();
        (source.count, source.array, source.lines, source.nul) =
            (self.count, self.array, self.lines, self.nul);
        (source.csv, source.jsonl, source.params) = (self.csv, self.jsonl, self.params);
        let is_typed =
            source.file().is_some_and(|path| path == Path::new("-")) && std::io::stdin().is_terminal();
        if self.each_agent && !source.is_bare() {
            return Err(Failure::usage("--each-agent and an input flag or --param each name all the tasks")
                .hint("give one"));
        }
        let is_bare = source.is_bare() && !self.each_agent;
        let has_file = source.file().is_some();
        let total = job.read_tasks(source).map_err(Failure::usage)?;
        let is_single = total == Some(1) && !has_file && !self.each_agent;
        let order = job.tasks.indexes();
        Ok(Shape {
            is_bare,
            is_single,
            is_typed,
            total,
            order,
            is_on_each_agent: self.each_agent,
            is_dry: false,
        })
    }
}
