//! A graph as a TOML file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kaon_runtime::state::{self, FileFault};
use serde::Deserialize;
use toml::Spanned;

use super::{BadGraph, Graph, Step};
use crate::fields::{
    self, Command, Condition, Count, Cpus, Indexes, List, Mount, Priority, Size, Tables, Text, Time, Total,
};
use crate::{BadJob, Job, Param, Source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<Text>,
    #[serde(default, alias = "steps")]
    step: Tables<Keys>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[step]] table, with two pairs of brackets")]
struct Keys {
    name: Option<Text>,
    after: List<Text>,
    after_each: List<Text>,
    command: Option<Command>,
    shell: bool,
    count: Option<Total>,
    array: Option<Indexes>,
    lines: Option<PathBuf>,
    null: bool,
    csv: Option<PathBuf>,
    jsonl: Option<PathBuf>,
    #[serde(alias = "params")]
    param: BTreeMap<Spanned<String>, List<Text>>,
    cpus: Option<Cpus>,
    mem: Option<Size>,
    pids: Option<Count>,
    #[serde(alias = "resource")]
    resources: BTreeMap<String, Count>,
    ports: Option<Count>,
    env: BTreeMap<String, Text>,
    clean_env: bool,
    cwd: Option<PathBuf>,
    image: Option<String>,
    #[serde(alias = "volume")]
    volumes: List<Mount>,
    on: List<Condition>,
    send: List<PathBuf>,
    stdout: Option<PathBuf>,
    stderr: Option<PathBuf>,
    revocable: bool,
    preemptible: bool,
    priority: Option<Priority>,
    exclusive: bool,
    timeout: Option<Time>,
    kill_grace: Option<Time>,
    retries: Option<Count>,
    at_most_once: bool,
    max_failures: Option<Total>,
    jobs: Option<Count>,
}

impl Graph {
    /// Reads and checks a TOML file, and gives the name in it too. Relative paths are from this process's directory.
    pub fn read(path: &Path) -> Result<(Self, Option<String>), BadJob> {
        let File { name, step: List(steps) } = state::read(path)?;
        let invalid = |why: String| FileFault::Invalid(why).at(path);
        if steps.is_empty() || steps.iter().any(|step| step.name.is_none()) {
            return Err(
                invalid("give each step a [[step]] table, with a `name` and a `command`".into()).into()
            );
        }
        let graph = steps.into_iter().map(Keys::into_step).collect::<Result<_, _>>().and_then(Self::new);
        Ok((graph.map_err(|why| invalid(why.to_string()))?, name.map(|it| it.0)))
    }
}

impl Keys {
    fn into_step(self) -> Result<Step, BadGraph> {
        let name = self.name.map(|it| it.0).unwrap_or_default();
        let bad = |cure: &str| BadGraph::Step(name.clone(), cure.into());
        let texts = |list: List<Text>| Vec::from_iter(list.0.into_iter().map(|it| it.0));
        let mut job = Job::new(Command::words(self.command, self.shell, self.image.is_some()).map_err(bad)?);
        job.needs.milli_cpus = self.cpus.map_or(job.needs.milli_cpus, |it| it.0);
        job.needs.mem_bytes = self.mem.map_or(0, |it| it.0);
        job.needs.named = fields::named(&self.resources).map_err(bad)?;
        let job = Job {
            shell: self.shell,
            env: fields::variables(self.env),
            clean_env: self.clean_env,
            cwd: self.cwd,
            stdout: self.stdout,
            stderr: self.stderr,
            send: self.send.0,
            image: self.image,
            volumes: self.volumes.0.into_iter().map(|it| it.0).collect(),
            ports: self.ports.map_or(0, |it| it.0),
            pids: self.pids.map(|it| it.0),
            revocable: self.revocable,
            preemptible: self.preemptible,
            priority: self.priority.map_or(0, |it| it.0),
            timeout: self.timeout.map(|it| it.0),
            kill_grace: self.kill_grace.map(|it| it.0),
            retries: self.retries.map_or(0, |it| it.0),
            at_most_once: self.at_most_once,
            max_failures: self.max_failures.map(|it| it.0),
            max_running: self.jobs.map(|it| it.0),
            on: self.on.0.into_iter().map(|it| it.0).collect(),
            exclusive: self.exclusive,
            ..job
        };
        let mut params = Vec::from_iter(self.param);
        params.sort_by_key(|(name, _)| name.span().start);
        let source = Source {
            count: self.count.map(|it| it.0),
            array: self.array.map(|it| it.0),
            lines: self.lines,
            nul: self.null,
            csv: self.csv,
            jsonl: self.jsonl,
            params: params
                .into_iter()
                .map(|(name, values)| Param { name: name.into_inner(), values: texts(values) })
                .collect(),
            ..Source::default()
        };
        Ok(Step {
            source: Some(source),
            after: texts(self.after),
            after_each: texts(self.after_each),
            ..Step::new(name, job)
        })
    }
}
