//! A service as a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use kaon_runtime::state::{self, FileFault};
use serde::Deserialize;
use serde_json::Value;

use super::{CheckFlags, Service};
use crate::BadJob;
use crate::fields::{self, Command, Condition, Count, Cpus, Mount, Port, Priority, Size, Tables, Text, Time};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: String,
    instances: Option<Count>,
    command: Option<Command>,
    #[serde(default)]
    shell: bool,
    cpus: Option<Cpus>,
    mem: Option<Size>,
    #[serde(default)]
    resources: BTreeMap<String, Count>,
    pids: Option<Count>,
    #[serde(default)]
    on: Vec<Condition>,
    ports: Option<Count>,
    #[serde(default)]
    env: BTreeMap<String, Text>,
    cwd: Option<PathBuf>,
    #[serde(default)]
    send: Vec<PathBuf>,
    #[serde(default)]
    exclusive: bool,
    priority: Option<Priority>,
    image: Option<String>,
    #[serde(default, alias = "volume")]
    volumes: Vec<Mount>,
    #[serde(default)]
    health: Tables<Health>,
    backoff: Option<Time>,
    max_backoff: Option<Time>,
    kill_grace: Option<Time>,
    #[serde(default)]
    stop_first: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[health]] table, with two pairs of brackets")]
struct Health {
    http: Option<String>,
    #[serde(default)]
    tcp: bool,
    command: Option<String>,
    port: Option<Port>,
    interval: Option<Time>,
    timeout: Option<Time>,
    grace: Option<Time>,
    failures: Option<Count>,
}

impl Service {
    /// Reads and checks a TOML file, or one of Marathon's apps in JSON. Relative paths in the first are from its own
    /// directory.
    pub fn read(path: &Path) -> Result<Self, BadJob> {
        let text = state::read_text(path)?;
        let service = if text.trim_start().starts_with('{') || path.extension() == Some("json".as_ref()) {
            from_json(&text)
        } else {
            let file: File = state::parse_text(&text).map_err(|fault| fault.at(path))?;
            file.into_service(path.parent().unwrap_or(path))
        };
        Ok(service.map_err(|why| FileFault::Invalid(why.to_string()).at(path))?)
    }
}

/// An app, bare or as `GET /v2/apps/ID` wraps it.
fn from_json(text: &str) -> Result<Service, Box<dyn std::error::Error>> {
    let mut json: Value =
        serde_json::from_str(text).map_err(|error| format!("it is not valid JSON: {error}"))?;
    match json.get_mut("app").map(Value::take).unwrap_or(json) {
        Value::Object(app) if !["apps", "groups"].iter().any(|key| app.contains_key(*key)) => {
            Ok(Service::from_app(app)?)
        }
        _ => Err("it is not one app; give each app of a list or a group a file of its own".into()),
    }
}

impl File {
    fn into_service(self, dir: &Path) -> Result<Service, Box<dyn std::error::Error>> {
        let words = Command::words(self.command, self.shell, self.image.is_some())?;
        let (mut service, time) = (Service::new(self.name, words), |time: Option<Time>| time.map(|it| it.0));
        service.needs.milli_cpus = self.cpus.map_or(service.needs.milli_cpus, |it| it.0);
        service.needs.mem_bytes = self.mem.map_or(0, |it| it.0);
        service.needs.named =
            fields::named(&self.resources).map_err(|cure| format!("`resources` is wrong: {cure}"))?;
        for Health { http, tcp, command, port, interval, timeout, grace, failures } in self.health.0 {
            if http.is_none() && !tcp && command.is_none() {
                return Err("a [[health]] table has no check; add `http`, `tcp = true` or `command`".into());
            }
            let (port, failures) = (port.map(|it| it.0), failures.map(|it| it.0));
            let [interval, timeout, grace] = [interval, timeout, grace].map(time);
            let flags = CheckFlags { http, tcp, command, port, interval, timeout, grace, failures };
            service.checks.extend(flags.into_checks()?);
        }
        let service = Service {
            instances: self.instances.map(|it| it.0),
            shell: self.shell,
            env: fields::variables(self.env),
            cwd: self.cwd,
            send: self.send,
            exclusive: self.exclusive,
            priority: self.priority.map_or(0, |it| it.0),
            image: self.image,
            volumes: self.volumes.into_iter().map(|it| it.0).collect(),
            ports: self.ports.map_or(0, |it| it.0),
            pids: self.pids.map(|it| it.0),
            on: self.on.into_iter().map(|it| it.0).collect(),
            backoff: time(self.backoff).unwrap_or(service.backoff),
            max_backoff: time(self.max_backoff).unwrap_or(service.max_backoff),
            kill_grace: time(self.kill_grace).unwrap_or(service.kill_grace),
            stop_first: self.stop_first,
            ..service
        };
        let service = service.anchored(dir)?;
        service.to_apply()?;
        Ok(service)
    }
}
