//! An app's container: its image, its volumes, and Docker's options.

use std::collections::BTreeMap;

use serde_json::json;

use super::fields::JsonFields;
use super::network::{self, AppPort, NetworkMode};
use super::sandbox::{self, AppVolume};

const PARAMETERS: &str = "kaon doesn't run Docker, and knows only the parameters env, workdir, volume, pids-limit, label, init, \
                          rm, and log-driver and log-opt for local files; leave this one out";

/// What `container` says. Without that field, it has its defaults.
#[derive(Default)]
pub(super) struct AppContainer {
    pub is_present: bool,
    /// Whether Marathon would hand it to Docker.
    pub is_docker: bool,
    pub image: Option<String>,
    pub always_pulls: bool,
    pub privileged: bool,
    pub volumes: Vec<AppVolume>,
    /// As `docker.network` spells it.
    pub network: Option<NetworkMode>,
    pub port_mappings: Option<Vec<AppPort>>,
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub pids: Option<u32>,
}

pub(super) fn read(app: &mut JsonFields<'_>) -> AppContainer {
    let container = app.object("container", |fields| {
        let kind = fields.or("type", String::from("DOCKER")).to_ascii_uppercase();
        if !["DOCKER", "MESOS"].contains(&&*kind) {
            fields.reject("type", "give DOCKER or MESOS");
        }
        fields.keep("type", &kind);
        fields.refuse(&["appc"], &[], "kaon runs Docker and OCI images; give `docker.image`");
        fields.refuse(&["linuxInfo"], &[], "kaon doesn't honour it; leave it out");
        let mut container = fields.object("docker", docker).unwrap_or_default();
        container.is_present = true;
        container.is_docker = kind == "DOCKER";
        // An export may have both spellings, with one of them empty.
        let newer = fields.take_objects("portMappings", network::port_mapping);
        if newer.as_ref().is_some_and(|it| !it.is_empty()) || container.port_mappings.is_none() {
            container.port_mappings = newer;
        }
        let has_image = container.image.is_some();
        container.volumes.extend(fields.objects("volumes", |volume| sandbox::volume(volume, has_image)));
        container
    });
    container.unwrap_or_default()
}

fn docker(fields: &mut JsonFields<'_>) -> AppContainer {
    fields.refuse(&["credential", "pullConfig"], &[], "give a registry's credentials to the agents");
    let image = fields.optional::<String>("image");
    match image.as_deref().map(kaon_image::canonical_name) {
        Some(Ok(_)) => {}
        Some(Err(why)) => fields.reject("image", why),
        None => fields.reject("image", "name one, or leave `docker` out"),
    }
    let mut container = AppContainer {
        image,
        always_pulls: fields.or("forcePullImage", false),
        privileged: fields.or("privileged", false),
        network: network::docker_mode(fields),
        port_mappings: fields.take_objects("portMappings", network::port_mapping),
        ..AppContainer::default()
    };
    fields.objects("parameters", |it| parameter(it, &mut container));
    container
}

/// One option of `docker run`.
fn parameter(fields: &mut JsonFields<'_>, container: &mut AppContainer) {
    let [key, value] = ["key", "value"].map(|key| fields.or(key, String::new()));
    match (&*key, &*value) {
        ("env", entry) => match entry.split_once('=') {
            Some((name, value)) => _ = container.env.insert(name.into(), value.into()),
            None => fields.reject("value", "give NAME=VALUE"),
        },
        ("workdir", path) if path.starts_with('/') => container.workdir = Some(path.into()),
        ("workdir", _) => fields.reject("value", "give an absolute path"),
        ("volume", text) => match AppVolume::from_docker(text) {
            Some(volume) => container.volumes.push(volume),
            None => {
                fields.reject("value", "give /HOST/PATH:/PATH, or that and :ro; kaon has no named volumes")
            }
        },
        ("pids-limit", count) => match count.parse() {
            Ok(count) => container.pids = Some(count),
            Err(_) => fields.reject("value", "give a number of processes"),
        },
        // Each container has an init and is removed, its logs are rotated files, and nothing lists labels.
        ("label" | "init" | "rm", _) | ("log-driver", "json-file" | "local") => {}
        ("log-opt", option) if option.starts_with("max-size=") || option.starts_with("max-file=") => {}
        ("cap-add" | "device" | "security-opt", _) => {
            fields.reject("key", format!("kaon doesn't honour {key}; an admin's app may be `privileged`"));
        }
        _ => fields.reject("key", format!("{:.100}: {PARAMETERS}", json!(key).to_string())),
    }
}
