//! A connection to a cluster, from which pools and runs start.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use kaon_client::{Client, Options};
use pyo3::prelude::*;

use crate::job::Flags;
use crate::run::Run;
use crate::{ClusterError, interruptibly, locked, to_exception};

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

#[pyclass(frozen, module = "kaon._native")]
pub struct Connection(Arc<Mutex<Option<Client>>>);

#[pymethods]
impl Connection {
    #[new]
    fn new(py: Python<'_>, cluster: Cluster) -> PyResult<Self> {
        Ok(Self(Arc::new(Mutex::new(Some(interruptibly(py, || cluster.connect())??)))))
    }

    fn run(&self, py: Python<'_>, flags: Flags) -> PyResult<Run> {
        let client = self.0.clone();
        Run::start(py, move || {
            let job = flags.into_job()?;
            let another = locked(&client).as_ref().map(Client::another);
            Ok((
                another
                    .ok_or_else(|| ClusterError::new_err("the client is closed"))?
                    .map_err(to_exception)?,
                job,
            ))
        })
    }

    fn close(&self, py: Python<'_>) {
        py.detach(|| drop(locked(&self.0).take()));
    }
}
