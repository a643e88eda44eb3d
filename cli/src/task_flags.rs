//! The flags that describe tasks, and the job that they make.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::{Inputs, Job, MilliCpus, Range, Resources, Tasks, Variable};

use crate::failure::Failure;
use crate::values;

#[derive(Bpaf)]
pub struct Flags {
    #[bpaf(external)]
    source: Source,
    #[bpaf(external)]
    each: Each,
}

/// Which tasks (without one of these, a single task):
#[derive(Bpaf)]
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
}

/// How they run:
#[derive(Bpaf)]
struct Each {
    /// The command is one sh script
    #[bpaf(long)]
    shell: bool,
    /// The cpus that each task needs, such as 0.5
    #[bpaf(long, argument("N"), fallback(MilliCpus::whole(1)), display_fallback)]
    cpus: MilliCpus,
    /// The memory that each task needs, such as 128MiB; counted, not enforced
    #[bpaf(long, argument::<String>("SIZE"), parse(values::size), optional)]
    mem: Option<u64>,
    /// Set a variable, or with K alone forward it; repeatable
    #[bpaf(long, argument::<OsString>("K=V"), map(values::variable), many)]
    env: Vec<Variable>,
    /// Inherit no variables
    #[bpaf(long)]
    clean_env: bool,
    /// Where tasks start [default: here]
    #[bpaf(long, argument("DIR"))]
    cwd: Option<PathBuf>,
    /// End an attempt that runs longer, such as 5s
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    timeout: Option<Duration>,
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
    /// Whether its lines are typed at a terminal.
    pub is_typed: bool,
    /// The indexes in input order.
    pub order: Vec<Range>,
}

impl Flags {
    pub fn max_running(&self) -> Option<u32> {
        self.each.max_running
    }

    /// `verb` is the command that has them.
    pub fn into_job(self, verb: &str, command: Vec<OsString>) -> Result<(Job, Shape), Failure> {
        if command.is_empty() {
            return Err(Failure::usage("no command is given")
                .hint(format!("put it after --, as in: kaon {verb} -- echo hello")));
        }
        let (mut job, each) = (Job::new(command), self.each);
        job.needs = Resources { milli_cpus: each.cpus, mem_bytes: each.mem.unwrap_or(0) };
        (job.shell, job.env, job.clean_env, job.cwd) = (each.shell, each.env, each.clean_env, each.cwd);
        (job.timeout, job.retries) = (each.timeout, each.retries);
        (job.max_failures, job.max_running) = (each.max_failures, each.max_running);
        job.at_most_once = each.at_most_once;
        let shape;
        (job.tasks, shape) = self.source.into_tasks()?;
        job.check().map_err(Failure::usage)?;
        Ok((job, shape))
    }
}

impl Source {
    fn into_tasks(self) -> Result<(Tasks, Shape), Failure> {
        let (order, is_bare) =
            match (self.count, self.array, self.lines) {
                (None, None, Some(path)) => {
                    let (inputs, total) = Inputs::lines(&path, self.nul).map_err(Failure::usage)?;
                    return Ok((
                        Tasks::Inputs(inputs),
                        Shape {
                            is_bare: false,
                            is_typed: path == Path::new("-") && std::io::stdin().is_terminal(),
                            total,
                            order: vec![Range::upto(u64::MAX)],
                        },
                    ));
                }
                (_, _, None) if self.nul => {
                    return Err(Failure::usage("-0 says how to split --lines, which is not given")
                        .hint("add --lines -"));
                }
                (None, None, None) => (vec![Range::upto(1)], true),
                (Some(count), None, None) => (vec![Range::upto(count)], false),
                (None, Some(ranges), None) => (ranges, false),
                _ => {
                    return Err(Failure::usage("--count, --array and --lines each name all the tasks")
                        .hint("give one"));
                }
            };
        let total = Some(kaon_schema::count_tasks(&order).map_err(Failure::usage)?);
        Ok((Tasks::Ranges(order.clone()), Shape { is_bare, is_typed: false, total, order }))
    }
}
