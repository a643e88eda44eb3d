//! A job, from the keywords that describe it.

use std::ffi::OsString;
use std::fmt::Debug;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use kaon_client::detached::Step;
use kaon_client::{Constraint, Job, Named, Param, Source, Variable, values};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// `kaon._flags.Flags`.
#[derive(Clone, FromPyObject)]
pub struct Flags {
    command: Vec<OsString>,
    count: Option<u64>,
    array: Option<String>,
    inputs: Option<Vec<OsString>>,
    lines: Option<PathBuf>,
    null: bool,
    csv: Option<PathBuf>,
    jsonl: Option<PathBuf>,
    rows: Option<String>,
    params: Vec<(String, Vec<String>)>,
    shell: bool,
    cpus: String,
    mem: Option<String>,
    resources: Vec<String>,
    env: Vec<(OsString, Option<OsString>)>,
    clean_env: bool,
    cwd: Option<PathBuf>,
    stdout: Option<PathBuf>,
    stderr: Option<PathBuf>,
    send: Vec<PathBuf>,
    image: Option<String>,
    volumes: Vec<OsString>,
    ports: u32,
    pids: Option<u32>,
    revocable: bool,
    preemptible: bool,
    priority: i32,
    exclusive: bool,
    on: Vec<String>,
    timeout: Option<String>,
    kill_grace: Option<String>,
    retries: u32,
    max_failures: Option<u64>,
    jobs: Option<u32>,
    at_most_once: bool,
}

impl Flags {
    /// It reads files, and so may block.
    pub fn into_job(self) -> PyResult<Job> {
        let job = self.into_unchecked_job()?;
        job.check().map_err(invalid)?;
        Ok(job)
    }

    pub fn into_unchecked_job(self) -> PyResult<Job> {
        let (mut job, source) = self.into_parts()?;
        job.read_tasks(source).map_err(invalid)?;
        Ok(job)
    }

    /// The job has not read its tasks yet.
    pub fn into_parts(self) -> PyResult<(Job, Source)> {
        let mut job = Job::new(self.command);
        job.needs.milli_cpus = parse("cpus", self.cpus, |text| text.parse())?;
        job.needs.mem_bytes = self.mem.map_or(Ok(0), |text| parse("mem", text, values::size))?;
        let needs =
            self.resources.into_iter().map(|text| parse("a resource", text, |text| Named::parse_need(&text)));
        job.needs.named = Named::new(needs.collect::<PyResult<Vec<_>>>()?).map_err(invalid)?;
        job.timeout = self.timeout.map(|text| parse("timeout", text, values::duration)).transpose()?;
        job.kill_grace =
            self.kill_grace.map(|text| parse("kill_grace", text, values::duration)).transpose()?;
        job.env = self.env.into_iter().map(|(name, value)| Variable { name, value }).collect();
        (job.shell, job.clean_env, job.cwd, job.at_most_once) =
            (self.shell, self.clean_env, self.cwd, self.at_most_once);
        (job.retries, job.max_failures, job.max_running) = (self.retries, self.max_failures, self.jobs);
        let volumes = self.volumes.into_iter().map(|text| parse("a volume", text, values::volume));
        (job.image, job.volumes) = (self.image, volumes.collect::<PyResult<_>>()?);
        (job.ports, job.pids, job.revocable) = (self.ports, self.pids, self.revocable);
        (job.exclusive, job.preemptible, job.priority) = (self.exclusive, self.preemptible, self.priority);
        (job.stdout, job.stderr, job.send) = (self.stdout, self.stderr, self.send);
        job.on = constraints(self.on)?;
        let mut source = Source::default();
        source.array = self.array.map(|text| parse("array", text, values::ranges)).transpose()?;
        source.inputs = self.inputs.map(|inputs| inputs.into_iter().map(OsString::into_vec).collect());
        (source.count, source.lines, source.nul) = (self.count, self.lines, self.null);
        (source.csv, source.jsonl, source.rows) = (self.csv, self.jsonl, self.rows.map(String::into_bytes));
        source.params = self.params.into_iter().map(|(name, values)| Param { name, values }).collect();
        Ok((job, source))
    }
}

/// `kaon.Step`.
#[derive(FromPyObject)]
pub struct StepFlags {
    name: String,
    after: Vec<String>,
    after_each: Vec<String>,
    #[pyo3(attribute("_flags"))]
    flags: Flags,
}

impl StepFlags {
    pub fn into_step(self) -> PyResult<Step> {
        let (job, source) = self.flags.into_parts()?;
        let mut step = Step::new(self.name, job);
        (step.source, step.after, step.after_each) = (Some(source), self.after, self.after_each);
        Ok(step)
    }
}

pub fn constraints(texts: Vec<String>) -> PyResult<Vec<Constraint>> {
    texts.into_iter().map(|text| parse("on", text, |text| text.parse())).collect()
}

pub fn parse<S: Clone + Debug, T>(
    keyword: &str,
    text: S,
    read: impl FnOnce(S) -> Result<T, &'static str>,
) -> PyResult<T> {
    read(text.clone()).map_err(|cure| invalid(format!("{keyword} can't be {text:?}: {cure}")))
}

pub fn invalid(why: impl ToString) -> PyErr {
    PyValueError::new_err(why.to_string())
}
