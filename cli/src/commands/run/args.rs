//! The flags of `kaon run`.

use std::ffi::OsString;
use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_client::{Job, Options};

use super::joblog::Successes;
use crate::cluster::connect;
use crate::commands::jobs::after::EarlierJobs;
use crate::failure::Failure;
use crate::flags::task::{Flags, JobFactory, JobShape, flags};
use crate::output::trace::Tracer;

pub const EXAMPLES: &str =
    "The command, --env, --cwd, --stdout, --stderr, --send and --return may have placeholders: {index} is the task's index, \
{} is its line, and {NAME} is a column or a parameter. As in GNU parallel, {.}, {/}, {//} and {/.} are parts of a path, \
{1} and {2} are from the lists after :::, {#} counts the tasks from 1, and {%} is a number that no other running task has.

Examples:
 kaon run --count 1000 -- echo hello world
 find . -name '*.log' | kaon run --lines - -- gzip
 kaon run convert {} {.}.png ::: *.jpg
 zcat big.gz | kaon run --pipe --keep-order -- grep ERROR
 kaon run --csv samples.csv --param k=21,31 -- ./assemble {reads} -k {k}
 kaon run --array 1-100 --shell -- './simulate {index} > out.{index}'";

#[derive(Bpaf)]
pub struct RunArgs {
    #[bpaf(external)]
    flags: Flags,
    #[bpaf(external(output_flags))]
    pub output: OutputFlags,
    #[bpaf(external(crate::commands::jobs::after::after))]
    pub after: EarlierJobs,
    /// A name to show in `kaon ps` and beside the progress bar
    #[bpaf(long, argument("NAME"))]
    pub name: Option<String>,
    /// Append a line of JSON to this file for each task that ends
    #[bpaf(long, argument::<PathBuf>("FILE"), parse(crate::flags::values::file_to_write), optional)]
    pub joblog: Option<PathBuf>,
    /// Don't pass this command's stdin to a single task
    #[bpaf(long)]
    pub no_stdin: bool,
    /// Skip the inputs that --joblog lists as succeeded
    #[bpaf(long)]
    resume: bool,
    /// At the end, print on stderr how long tasks spent in each stage
    #[bpaf(long)]
    trace: bool,
    /// With --trace, also write a timeline for ui.perfetto.dev
    #[bpaf(long, argument::<PathBuf>("FILE"), parse(crate::flags::values::file_to_write), optional)]
    out: Option<PathBuf>,
    #[bpaf(external(run_cluster_flags))]
    cluster: RunClusterFlags,
}

/// Output:
#[derive(Bpaf, Clone, Copy)]
pub struct OutputFlags {
    /// Print output in the order of the inputs, instead of as tasks end
    #[bpaf(short, long)]
    pub keep_order: bool,
    /// Print one JSON object per task, which includes its output
    #[bpaf(long)]
    pub json: bool,
    /// Start each line with its task's input and a tab
    #[bpaf(long)]
    pub tag: bool,
}

/// Which cluster:
#[derive(Bpaf)]
struct RunClusterFlags {
    /// The cluster's access file [default: $KAON_ACCESS, else access.toml in the default state directory, else an embedded cluster]
    #[bpaf(long, argument("FILE"))]
    access: Option<PathBuf>,
    /// Use an embedded cluster on this host, even if a cluster is configured
    #[bpaf(long)]
    local: bool,
    /// Send tasks straight to the agents, instead of through the master
    #[bpaf(long)]
    direct: bool,
}

impl RunArgs {
    pub fn options(&self) -> Result<Options, Failure> {
        let mut options = connect::options(self.cluster.access.clone(), self.cluster.local)?;
        options.local_cpus = self.flags.max_running();
        Ok(options)
    }

    pub fn is_dry(&self) -> bool {
        self.flags.dry_run
    }

    pub fn tracer(&self) -> Result<Option<Tracer>, Failure> {
        if self.out.is_some() && !self.trace {
            return Err(Failure::usage("--out names the timeline of --trace")
                .hint("add --trace; the tasks' output goes to stdout"));
        }
        self.trace.then(|| Tracer::new(self.out.clone())).transpose()
    }

    pub fn is_direct(&self) -> bool {
        self.cluster.direct
    }

    /// What `--resume` skips.
    pub fn successes(&self) -> Result<Successes, Failure> {
        match (&self.joblog, self.resume) {
            (_, false) => Ok(Successes::default()),
            (Some(path), true) => Successes::read(path),
            (None, true) => {
                Err(Failure::usage("--resume needs a joblog, and none is named").hint("add --joblog FILE"))
            }
        }
    }

    pub fn into_job(self, command: Vec<OsString>) -> Result<(Job, JobShape, JobFactory), Failure> {
        crate::output::tag::check(self.output.tag, self.output.json)?;
        let (job, shape, factory) = self.flags.into_job("run", command)?;
        if shape.is_on_each_agent && self.cluster.direct {
            return Err(Failure::usage("--each-agent needs the master to schedule").hint("drop --direct"));
        }
        Ok((job, shape, factory))
    }
}
