//! A connection to a cluster, and its detached jobs.

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use kaon_client::detached::{Changes, JobRef, Jobs, Logs, Results};
use kaon_client::{Client, Error, JobId, JobInfo, Options, TaskState, values};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::job::{Flags, parse};
use crate::readers::{LogReader, ResultReader};
use crate::{ClusterError, interruptibly, locked, to_exception};

thread_local! {
    /// What a signal's handler raised during this thread's request.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// `kaon._flags.Cluster`.
#[derive(FromPyObject)]
pub struct Cluster {
    access: Option<PathBuf>,
    local: bool,
    local_cpus: Option<u32>,
    program: PathBuf,
}

impl Cluster {
    pub fn connect(self) -> PyResult<Client> {
        let mut options = Options::default();
        (options.access, options.local) = (self.access, self.local);
        (options.local_cpus, options.program) = (self.local_cpus, Some(self.program));
        Client::connect(&options).map_err(to_exception)
    }
}

/// A job, an index, a state, the attempts and an agent.
type Task = (u64, u64, &'static str, u32, Option<String>);

#[pyclass(frozen, weakref, module = "kaon._native")]
pub struct Connection {
    client: Mutex<Option<Client>>,
    /// Those that no thread is using.
    idle: Mutex<Vec<Jobs>>,
    #[pyo3(get)]
    is_embedded: bool,
}

impl Connection {
    /// Makes requests without the interpreter's lock, and looks for a Ctrl-C while they take long.
    pub fn with<T: Send>(
        &self,
        py: Python<'_>,
        requests: impl FnOnce(&mut Jobs) -> Result<T, Error> + Send,
    ) -> PyResult<T> {
        let outcome = py.detach(|| {
            let idle = locked(&self.idle).pop().map(Ok);
            let mut jobs = match idle.or_else(|| locked(&self.client).as_ref().map(Client::jobs))? {
                Ok(jobs) => jobs,
                Err(error) => return Some(Err(error)),
            };
            jobs.on_pause(|_| {
                Python::try_attach(|py| py.check_signals().map_err(|raised| RAISED.set(Some(raised))).is_ok())
                    == Some(true)
            });
            let outcome = requests(&mut jobs);
            locked(&self.idle).extend(locked(&self.client).is_some().then_some(jobs));
            Some(outcome)
        });
        let outcome = outcome.ok_or_else(|| ClusterError::new_err("the client is closed"))?;
        outcome.map_err(|error| RAISED.take().unwrap_or_else(|| to_exception(error)))
    }
}

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, cluster: Cluster) -> PyResult<Self> {
        interruptibly(py, || {
            let client = cluster.connect()?;
            let (idle, is_embedded) =
                (Mutex::new(vec![client.jobs().map_err(to_exception)?]), client.is_embedded());
            Ok(Self { client: Mutex::new(Some(client)), idle, is_embedded })
        })?
    }

    fn submit(&self, py: Python<'_>, flags: Flags, name: Option<String>) -> PyResult<u64> {
        let job = py.detach(|| flags.into_job())?;
        Ok(self.with(py, |jobs| jobs.submit(job, name.as_deref()))?.0)
    }

    fn all<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyDict>>> {
        self.with(py, Jobs::list)?.into_iter().map(|info| fields(py, info)).collect()
    }

    fn status<'py>(&self, py: Python<'py>, job: &str) -> PyResult<Bound<'py, PyDict>> {
        let Ok(job) = job.parse::<JobRef>();
        fields(py, self.with(py, |jobs| jobs.status(job))?)
    }

    fn wait<'py>(&self, py: Python<'py>, job: u64, seconds: f64) -> PyResult<Bound<'py, PyDict>> {
        fields(
            py,
            self.with(py, |jobs| jobs.wait(JobId(job), Duration::try_from_secs_f64(seconds.max(0.0)).ok()))?,
        )
    }

    fn cancel(&self, py: Python<'_>, job: u64) -> PyResult<()> {
        self.with(py, |jobs| jobs.cancel(JobId(job)).map(drop))
    }

    fn retry(
        &self,
        py: Python<'_>,
        job: u64,
        mem: Option<String>,
        timeout: Option<String>,
        max_failures: Option<u64>,
    ) -> PyResult<()> {
        let mut changes = Changes::default();
        changes.mem_bytes = mem.map(|text| parse("mem", text, values::size)).transpose()?;
        changes.timeout = timeout.map(|text| parse("timeout", text, values::duration)).transpose()?;
        changes.max_failures = max_failures;
        self.with(py, |jobs| jobs.retry(JobId(job), &changes).map(drop))
    }

    fn forget(&self, py: Python<'_>, job: u64) -> PyResult<()> {
        self.with(py, |jobs| jobs.forget(JobId(job)))
    }

    fn tasks(&self, py: Python<'_>, job: Option<u64>, indexes: Option<Vec<u64>>) -> PyResult<Vec<Task>> {
        let tasks = self.with(py, |jobs| match (job.map(JobId), indexes) {
            (Some(job), Some(indexes)) => jobs.tasks(job, &indexes),
            (job, _) => jobs.running(job),
        })?;
        Ok(tasks
            .into_iter()
            .map(|it| {
                (it.job.0, it.index, it.state.word(), it.attempts, it.agent.as_deref().map(String::from))
            })
            .collect())
    }

    fn results(this: Py<Self>, job: u64) -> ResultReader {
        ResultReader { connection: this, results: Results::of(JobId(job), None) }
    }

    fn logs(
        this: Py<Self>,
        py: Python<'_>,
        job: u64,
        index: Option<u64>,
        follows: bool,
    ) -> PyResult<LogReader> {
        let logs = this.get().with(py, |jobs| Logs::open(jobs, JobId(job), index, follows))?;
        Ok(LogReader { connection: this, logs })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| {
            let client = locked(&self.client).take();
            drop((std::mem::take(&mut *locked(&self.idle)), client));
        });
    }
}

fn fields(py: Python<'_>, info: JobInfo) -> PyResult<Bound<'_, PyDict>> {
    let (fields, counts, seconds) = (PyDict::new(py), PyDict::new(py), |us: u64| us as f64 / 1e6);
    TaskState::ALL.iter().try_for_each(|&state| counts.set_item(state.word(), info.count(state)))?;
    fields.set_item("job", info.job.0)?;
    fields.set_item("name", Some(&info.name).filter(|name| !name.is_empty()))?;
    fields.set_item("state", info.state.word())?;
    fields.set_item("tasks", info.tasks())?;
    fields.set_item("counts", counts)?;
    fields.set_item("command", &info.command)?;
    fields.set_item("submitted", seconds(info.submitted_us))?;
    fields.set_item("ended", info.ended_us.map(seconds))?;
    fields.set_item("note", Some(&info.note).filter(|note| !note.is_empty()))?;
    Ok(fields)
}
