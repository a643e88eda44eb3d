//! Describing a service, and turning the description into what the master takes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use kaon_schema::message::{ApplyService, Submit};
use kaon_schema::{InvalidJob, MilliCpus, Policy, Resources, Supervision, Template, limits};

use super::Check;
use super::marathon::App;
use crate::values::micros;
use crate::{BadJob, Job, Variable, Volume};

/// A command to keep running. It inherits neither variables nor a directory. The fields that a [`Job`] has too mean
/// what they do there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Service {
    pub name: String,
    /// Without it, a new service has one, and another keeps its number.
    pub instances: Option<u32>,
    pub command: Vec<OsString>,
    pub shell: bool,
    /// A tenth of a cpu by default.
    pub needs: Resources,
    pub env: Vec<Variable>,
    /// `/` by default, or the image's directory, or the folder of the files that are sent.
    pub cwd: Option<PathBuf>,
    /// Any change in these files makes a new version.
    pub send: Vec<PathBuf>,
    pub exclusive: bool,
    pub priority: i32,
    pub image: Option<String>,
    pub volumes: Vec<Volume>,
    pub ports: u32,
    pub pids: Option<u32>,
    /// What its agents must meet.
    pub on: Vec<crate::Constraint>,
    /// An instance counts as running once all have passed, or with none after a second.
    pub checks: Vec<Check>,
    /// The pause before a restart, which doubles with each failure in a row. 1 s by default.
    pub backoff: Duration,
    /// Where that doubling stops. 5 minutes by default.
    pub max_backoff: Duration,
    /// How long an instance has from SIGTERM to SIGKILL. 3 s by default.
    pub kill_grace: Duration,
    /// Whether an update stops each old instance before it starts the new one.
    pub stop_first: bool,
    pub(super) app: Option<App>,
}

impl Service {
    /// A tenth of a cpu.
    pub const DEFAULT_NEEDS: Resources = Resources::new(MilliCpus(100), 0);

    /// With every default.
    pub fn new(name: impl Into<String>, command: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        Self {
            name: name.into(),
            instances: None,
            command: command.into_iter().map(Into::into).collect(),
            shell: false,
            needs: Self::DEFAULT_NEEDS,
            env: Vec::new(),
            cwd: None,
            send: Vec::new(),
            exclusive: false,
            priority: 0,
            image: None,
            volumes: Vec::new(),
            ports: 0,
            pids: None,
            on: Vec::new(),
            checks: Vec::new(),
            backoff: Duration::from_secs(1),
            max_backoff: Duration::from_secs(300),
            kill_grace: Duration::from_secs(3),
            stop_first: false,
            app: None,
        }
    }

    /// With what `job` says of each task's launch: all the fields that the two have in common.
    pub fn like(name: impl Into<String>, job: Job) -> Self {
        let Job { command, shell, needs, env, cwd, send, exclusive, priority, .. } = job;
        let Job { image, volumes, ports, pids, on, .. } = job;
        let plain = Self::new(name, command);
        Self { shell, needs, env, cwd, send, exclusive, priority, image, volumes, ports, pids, on, ..plain }
    }

    /// Checks it without a cluster.
    pub fn check(&self) -> Result<(), BadJob> {
        if self.only_resumes() { super::checked(&self.name).map(drop) } else { self.to_apply().map(drop) }
    }

    /// Whether it has nothing but a name, and perhaps a number of instances.
    pub(super) fn only_resumes(&self) -> bool {
        *self == Self { instances: self.instances, ..Self::new(&self.name, [""; 0]) }
    }

    fn starts_on_the_host(&self) -> bool {
        self.image.is_none() && self.send.is_empty()
    }

    /// Makes the relative paths on the host absolute, from `dir`. That includes a program such as `./serve`, unless
    /// the service has a directory or sent files to find it in.
    pub(super) fn anchored(mut self, dir: &Path) -> Result<Self, BadJob> {
        let absolute = |path: &Path| std::path::absolute(dir.join(path)).map_err(BadJob::NoDirectory);
        for volume in &mut self.volumes {
            volume.source = absolute(&volume.source)?;
        }
        let starts_on_the_host = self.starts_on_the_host();
        match (&mut self.cwd, self.command.first_mut()) {
            _ if !starts_on_the_host => {}
            (Some(cwd), _) => *cwd = absolute(cwd)?.components().collect(),
            (None, Some(program)) if !self.shell && program.as_bytes().contains(&b'/') => {
                *program = absolute(program.as_ref())?.into();
            }
            (None, _) => {}
        }
        Ok(self)
    }

    pub(super) fn to_apply(&self) -> Result<ApplyService, BadJob> {
        if self.command.is_empty() && self.image.is_none() {
            return Err(BadJob::ServiceInPart);
        }
        if self.instances.is_some_and(|instances| instances > limits::INSTANCES) {
            return Err(InvalidJob::Instances.into());
        }
        // Any difference makes a new version, so neither the caller's directory nor the order of variables may show.
        let Self {
            command,
            shell,
            needs,
            mut env,
            cwd,
            image,
            volumes,
            ports,
            pids,
            exclusive,
            priority,
            ..
        } = self.clone().anchored(Path::new("."))?;
        env.sort_by(|one, other| one.name.cmp(&other.name));
        let cwd = cwd.or_else(|| self.starts_on_the_host().then(|| "/".into()));
        let job = Job {
            shell,
            needs,
            env,
            clean_env: true,
            cwd,
            image,
            volumes,
            ports,
            pids,
            exclusive,
            ..Job::new(command)
        };
        let Submit { template, policy: Policy { needs, .. }, .. } = job.to_submit()?;
        let supervision = Supervision {
            name: self.name.clone(),
            checks: self.checks.iter().map(Check::on_the_wire).collect(),
            backoff_us: micros(self.backoff),
            longest_backoff_us: micros(self.max_backoff.max(self.backoff)),
            ..Supervision::default()
        };
        let mut template = Template {
            base_dir: if job.image.is_some() { Vec::new() } else { b"/".into() },
            grace_us: Some(micros(self.kill_grace)),
            service: Some(supervision),
            on: self.on.clone(),
            untraced: true,
            ..Arc::unwrap_or_clone(template)
        };
        self.app.iter().for_each(|app| app.complete(self, &mut template));
        template.check()?;
        let (instances, stops_first) = (self.instances, self.stop_first);
        let App { definition, unix_user, one_per_agent, .. } = self.app.clone().unwrap_or_default();
        let template = Arc::new(template);
        Ok(ApplyService {
            template,
            needs,
            instances,
            stops_first,
            one_per_agent,
            unix_user,
            definition,
            priority,
        })
    }
}
