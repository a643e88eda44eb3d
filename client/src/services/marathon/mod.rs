//! Marathon's app definitions, as services.

mod container;
mod fields;
mod placement;
mod supervision;
#[cfg(test)]
mod tests;

use std::cell::RefCell;
use std::collections::BTreeMap;

use kaon_schema::{MilliCpus, Named, Template, Word, limits};
use serde_json::{Map, Value, json};

use self::fields::Fields;
use super::Service;
use crate::Variable;

/// What Marathon adds to an app that it shows.
const READ_ONLY: [&str; 11] = [
    "version",
    "versionInfo",
    "tasks",
    "tasksRunning",
    "tasksStaged",
    "tasksHealthy",
    "tasksUnhealthy",
    "taskStats",
    "deployments",
    "lastTaskFailure",
    "readinessCheckResults",
];
const LABEL_PREFIX: &str = "MARATHON_APP_LABEL_";
/// A label makes no variable if that would have a name or a value of this length.
const LABEL_CHARS: usize = 512;

/// What is wrong with one field.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// As in `/healthChecks(0)/protocol`. It is `/` for the app as a whole.
    pub path: String,
    /// The cause and the cure.
    pub error: String,
}

/// Why an app can't be a service.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", Vec::from_iter(.0.iter().map(|it| format!("{}: {}", it.path, it.error))).join("; and "))]
pub struct BadApp(pub Vec<Fault>);

impl BadApp {
    /// With one fault.
    pub fn at(path: &str, error: impl ToString) -> Self {
        Self(vec![Fault { path: path.into(), error: error.to_string() }])
    }
}

/// What only an app has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct App {
    /// Its JSON, with every default and without `instances`.
    pub definition: String,
    pub unix_user: String,
    pub one_per_agent: bool,
    backoff_permille: u32,
    ports: container::Ports,
}

impl App {
    /// An app has no placeholders: its command and its variables stay as they were written.
    pub fn complete(&self, service: &Service, template: &mut Template) {
        let shell = ["/bin/sh", "-c"].into_iter().filter(|_| service.shell).map(Word::literal);
        template.argv =
            shell.chain(service.command.iter().map(|it| Word::literal(it.as_encoded_bytes()))).collect();
        let entry = |Variable { name, value }: &Variable| {
            let value = value.as_deref().unwrap_or_default();
            Word::literal([name.as_encoded_bytes(), b"=", value.as_encoded_bytes()].concat())
        };
        template.env = service.env.iter().map(entry).collect();
        if let Some(supervision) = &mut template.service {
            (supervision.is_app, supervision.backoff_permille) = (true, Some(self.backoff_permille));
            let container::Ports { variables, numbers, are_required } = self.ports.clone();
            supervision.port_variables = variables;
            (supervision.declared_ports, supervision.requires_ports) = (numbers, are_required);
        }
    }
}

/// The service of an app: `/shop/web` is `shop_web`. No id has an underscore, so no two have one name.
pub fn service_name(id: &str) -> Result<String, BadApp> {
    let is_label = |label: &str| {
        let is_allowed = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'-';
        !label.is_empty() && label.bytes().all(is_allowed) && label.trim_matches('-') == label
    };
    let path = id.trim_matches('/');
    if matches!(path.rsplit('/').next(), Some("restart" | "tasks" | "versions")) {
        return Err(BadApp::at(
            "/id",
            "the API's paths end in restart, tasks and versions; end the id otherwise",
        ));
    }
    if path.len() <= limits::NAME_BYTES && path.split(['/', '.']).all(is_label) {
        return Ok(path.replace('/', "_"));
    }
    let cure = "give an id such as /shop/web: up to 128 lower-case letters and digits, with dashes, dots and slashes \
                between them";
    Err(BadApp::at("/id", cure))
}

/// The id of a service, unless its name is no app's.
pub fn app_id(name: &str) -> Option<String> {
    Some(format!("/{}", name.replace('_', "/"))).filter(|id| service_name(id).is_ok_and(|it| it == name))
}

impl Service {
    /// Translates and checks one of Marathon's apps.
    pub fn from_app(app: Map<String, Value>) -> Result<Self, BadApp> {
        let faults = RefCell::default();
        let mut fields = Fields::new(String::new(), app, &faults);
        let (mut service, mut app) = (Self::new("", [""; 0]), App::default());
        match service_name(&fields.take::<String>("id").unwrap_or_default()) {
            Ok(name) => service.name = name,
            Err(BadApp(more)) => faults.borrow_mut().extend(more),
        }
        fields.keep("id", app_id(&service.name));
        service.instances = fields.take("instances");
        if service.instances > Some(limits::INSTANCES) {
            fields.fault("instances", format!("give at most {}", limits::INSTANCES));
        }
        app.unix_user = fields.optional("user").unwrap_or_default();
        container::read(&mut fields, &mut service);
        app.ports = container::ports(&mut fields, &mut service);
        app.one_per_agent = placement::read(&mut fields, &mut service);
        app.backoff_permille = supervision::read(&mut fields, &mut service);
        command(&mut fields, &mut service);
        needs(&mut fields, &mut service);
        variables(&mut fields, &mut service);
        refuse_the_rest(&mut fields);
        app.definition = Value::from(fields.finish()).to_string();
        match faults.into_inner() {
            faults if !faults.is_empty() => Err(BadApp(faults)),
            _ if app.definition.len() > limits::DEFINITION_BYTES => {
                Err(BadApp::at("/", "it is over 256 KiB; move its largest values into files"))
            }
            _ => {
                service.app = Some(app);
                service.to_apply().map_err(|why| BadApp::at("/", why))?;
                Ok(service)
            }
        }
    }
}

fn command(fields: &mut Fields<'_>, service: &mut Service) {
    match (fields.optional::<String>("cmd"), fields.optional::<Vec<String>>("args")) {
        (Some(_), Some(_)) => fields.fault("cmd", "give `cmd` or `args`, and not both"),
        (Some(script), None) => (service.command, service.shell) = (vec![script.into()], true),
        (None, Some(words)) => service.command = words.into_iter().map(Into::into).collect(),
        (None, None) if service.image.is_some() => {}
        (None, None) => fields.fault("cmd", "give `cmd`, `args` or `container.docker.image`"),
    }
    // So no program is looked for where the app was read.
    service.cwd = service.image.is_none().then(|| "/".into());
}

fn needs(fields: &mut Fields<'_>, service: &mut Service) {
    let needs = &mut service.needs;
    needs.milli_cpus = MilliCpus((fields.or("cpus", 1.0) * 1000.0).round() as u64);
    if !needs.is_valid() {
        fields.fault("cpus", "give a number from 0.001 to 1000000");
    }
    match fields.or("mem", 128.0) * f64::from(1 << 20) {
        bytes if (0.0..=crate::Resources::MAX_MEM_BYTES as f64).contains(&bytes) => {
            needs.mem_bytes = bytes as u64
        }
        _ => fields.fault("mem", "give a number of MiB, or 0 for no limit"),
    }
    let gpus = Some(fields.or("gpus", 0u32)).filter(|&count| count > 0);
    let need = gpus.map(|count| Named::parse_need(&format!("gpu={count}"))).transpose();
    match need.and_then(Named::new) {
        Ok(named) => needs.named = named,
        Err(cure) => fields.fault("gpus", cure),
    }
    fields.refuse(&["disk"], &[], "kaon neither reserves nor limits disk; set it to 0");
    fields.keep("disk", 0.0);
}

fn variables(fields: &mut Fields<'_>, service: &mut Service) {
    let (mut own, mut env) = (BTreeMap::new(), BTreeMap::new());
    for (name, value) in fields.or("env", Map::new()) {
        let fault = |error| fields.fault(&format!("env/{name}"), error);
        match value {
            Value::String(text) => _ = own.insert(name, text),
            Value::Object(_) => fault("kaon has no store of secrets; give the value as a string"),
            _ => fault("it must be a string; put it in quotes"),
        }
    }
    let mut labels = Vec::new();
    for (key, value) in fields.or("labels", BTreeMap::<String, String>::new()) {
        let is_short =
            LABEL_PREFIX.len() + key.chars().count() < LABEL_CHARS && value.chars().count() < LABEL_CHARS;
        if is_short && env.insert(format!("{LABEL_PREFIX}{}", variable_name(&key)), value).is_none() {
            labels.push(variable_name(&key));
        }
    }
    env.insert("MARATHON_APP_LABELS".into(), labels.join(" "));
    env.insert("MARATHON_APP_ID".into(), app_id(&service.name).unwrap_or_default());
    env.extend(service.image.clone().map(|image| ("MARATHON_APP_DOCKER_IMAGE".into(), image)));
    for key in ["cpus", "mem", "disk", "gpus"] {
        env.insert(format!("MARATHON_APP_RESOURCE_{}", variable_name(key)), fields.kept[key].to_string());
    }
    env.extend(own);
    let variable =
        |(name, value): (String, String)| Variable { name: name.into(), value: Some(value.into()) };
    service.env = env.into_iter().map(variable).collect();
}

/// In capitals, with one underscore for each run of what a variable's name can't have.
fn variable_name(text: &str) -> String {
    let is_allowed = |it: &char| it.is_ascii_alphanumeric() || *it == '_';
    let mut letters = Vec::from_iter(text.chars());
    letters.dedup_by(|later, earlier| !is_allowed(later) && !is_allowed(earlier));
    letters.iter().map(|it| if is_allowed(it) { it.to_ascii_uppercase() } else { '_' }).collect()
}

fn refuse_the_rest(fields: &mut Fields<'_>) {
    fields.ignore(&READ_ONLY);
    let mut refuse = |keys: &[&str], harmless: &[Value], cure| fields.refuse(keys, harmless, cure);
    refuse(
        &["fetch", "uris", "storeUrls"],
        &[],
        "kaon fetches no files for an app; put them in an image or on the agents, or download them in `cmd`",
    );
    refuse(&["executor"], &[json!("//cmd")], "an app can't have an executor of its own; leave it out");
    refuse(
        &["dependencies"],
        &[],
        "kaon doesn't order apps; leave it out, and apply each with --wait in turn",
    );
    refuse(&["readinessChecks", "check"], &[], "an update waits for `healthChecks` alone; move it there");
    refuse(&["secrets"], &[], "kaon has no store of secrets; give the values in `env`");
    refuse(
        &["residency"],
        &[],
        "kaon has no persistent volumes; use `hostPath`, with a constraint on `hostname`",
    );
    refuse(&["killSelection"], &[json!("YOUNGEST_FIRST")], "the highest indexes go first; leave it out");
    refuse(
        &["tty", "resourceLimits", "executorResources", "taskRateLimit"],
        &[],
        "kaon doesn't honour it; leave it out",
    );
}
