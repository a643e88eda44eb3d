//! The flags of `kaon run`.

use std::ffi::OsString;
use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_client::{Job, Options};

use crate::failure::Failure;
use crate::request;
use crate::task_flags::{Flags, Shape, flags};
use crate::trace::Tracer;

pub const EXAMPLES: &str = "In the command, --env and --cwd, {index} is the task's index and {} is its line.
 kaon run --count 1000 -- echo hello world
 find . -name '*.log' | kaon run --lines - -- gzip
 kaon run --array 1-100 --shell -- './simulate {index} > out.{index}'";

#[derive(Bpaf)]
pub struct Args {
    #[bpaf(external)]
    flags: Flags,
    #[bpaf(external)]
    pub output: Output,
    /// At the end, say on stderr where the tasks' time went
    #[bpaf(long)]
    trace: bool,
    /// With --trace, also write a timeline, which ui.perfetto.dev opens
    #[bpaf(long, argument::<PathBuf>("FILE"), parse(crate::values::file_to_write), optional)]
    out: Option<PathBuf>,
    #[bpaf(external)]
    cluster: Cluster,
}

/// Output:
#[derive(Bpaf, Clone, Copy)]
pub struct Output {
    /// Print in input order, not as tasks end
    #[bpaf(long)]
    pub keep_order: bool,
    /// Print one JSON object for each task, with its output in it
    #[bpaf(long)]
    pub json: bool,
}

/// Which cluster:
#[derive(Bpaf)]
struct Cluster {
    /// Its access file [default: $KAON_ACCESS, else the one in the default state directory, else an embedded cluster]
    #[bpaf(long, argument("FILE"))]
    access: Option<PathBuf>,
    /// Use an embedded cluster on this host, whatever is configured
    #[bpaf(long)]
    local: bool,
    /// Schedule from this process, straight to the agents
    #[bpaf(long)]
    direct: bool,
}

impl Args {
    pub fn options(&self) -> Result<Options, Failure> {
        let mut options = request::options(self.cluster.access.clone(), self.cluster.local)?;
        options.local_cpus = self.flags.max_running();
        Ok(options)
    }

    pub fn tracer(&self) -> Result<Option<Tracer>, Failure> {
        if self.out.is_some() && !self.trace {
            return Err(Failure::usage("--out names the timeline of --trace")
                .hint("add --trace; the tasks' output goes to stdout"));
        }
        self.trace.then(|| Tracer::new(self.out.clone())).transpose()
    }

    pub fn into_job(self, command: Vec<OsString>) -> Result<(Job, Shape), Failure> {
        let (mut job, shape) = self.flags.into_job("run", command)?;
        job.direct = self.cluster.direct;
        Ok((job, shape))
    }
}
