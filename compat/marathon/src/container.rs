//! An app's image, volumes and ports.

use kaon_schema::limits;
use serde_json::json;

use super::fields::JsonFields;
use super::{Service, variable_name};
use kaon_client::Volume;

const HOST_NETWORK: &str =
    "tasks share their host's network; leave it out, give `portDefinitions`, and listen on $PORT0";

pub(super) fn read(app: &mut JsonFields<'_>, service: &mut Service) {
    app.refuse(&["ipAddress"], &[], HOST_NETWORK);
    app.objects("networks", |network| {
        network.refuse(&["mode", "name", "labels"], &[json!("host")], HOST_NETWORK)
    });
    app.keep("networks", json!([{"mode": "host"}]));
    app.object("container", |container| {
        if !["DOCKER", "MESOS"].contains(&&*container.or("type", String::from("DOCKER"))) {
            container.reject("type", "give DOCKER or MESOS");
        }
        container.refuse(&["portMappings"], &[], HOST_NETWORK);
        container.refuse(&["appc"], &[], "kaon runs Docker and OCI images; give `docker.image`");
        container.refuse(&["linuxInfo"], &[], "kaon doesn't honour it; leave it out");
        service.image = container.object("docker", image).flatten();
        service.volumes = container.objects("volumes", volume);
        if service.image.is_none() && !service.volumes.is_empty() {
            container
                .reject("volumes", "kaon mounts them only with an image; name one, or use the host's paths");
        }
    });
}

fn image(docker: &mut JsonFields<'_>) -> Option<String> {
    docker.refuse(&["network", "portMappings"], &[json!("HOST")], HOST_NETWORK);
    docker.refuse(&["privileged"], &[], "no container is privileged; run the app without an image");
    docker.refuse(&["parameters"], &[], "kaon doesn't run Docker; leave them out");
    docker.refuse(
        &["forcePullImage"],
        &[],
        "kaon doesn't pull anew for each task; name the image by its digest",
    );
    docker.refuse(&["credential", "pullConfig"], &[], "give a registry's credentials to the agents");
    let image = docker.optional::<String>("image");
    match image.as_deref().map(kaon_image::canonical_name) {
        Some(Ok(_)) => {}
        Some(Err(why)) => docker.reject("image", why),
        None => docker.reject("image", "name one, or leave `docker` out"),
    }
    image
}

fn volume(volume: &mut JsonFields<'_>) -> Volume {
    volume.refuse(
        &["persistent", "external", "secret"],
        &[],
        "kaon's volumes are paths of the host; give `hostPath`",
    );
    let [source, target] = ["hostPath", "containerPath"].map(|key| {
        let path = volume.or(key, String::new());
        if !path.starts_with('/') {
            volume.reject(key, "an app has no sandbox; give an absolute path");
        }
        path.into()
    });
    let mode = volume.or("mode", String::from("RW"));
    if !["RO", "RW"].contains(&&*mode) {
        volume.reject("mode", "give RO or RW");
    }
    Volume { source, target, read_only: mode == "RO" }
}

/// An app's ports, each in turn.
pub(super) struct AppPorts {
    /// The variable that its name gives, or an empty string.
    pub variables: Vec<String>,
    /// Its number, or 0.
    pub numbers: Vec<u32>,
    /// Whether those are the host's ports. Otherwise they only name variables, and are kept for load balancers.
    pub are_required: bool,
}

pub(super) fn ports(app: &mut JsonFields<'_>, service: &mut Service) -> AppPorts {
    let are_required = app.take("requirePorts").unwrap_or(false);
    if are_required {
        app.keep("requirePorts", true);
    }
    let are_defined = app.has("portDefinitions");
    let numbers = app.take::<Vec<u16>>("ports").unwrap_or(if are_defined { Vec::new() } else { vec![0] });
    let mut variables = app.objects("portDefinitions", |port| {
        port.or("port", 0u16);
        port.optional::<std::collections::BTreeMap<_, _>>("labels");
        if !port.or("protocol", String::from("tcp")).split(',').all(|it| ["tcp", "udp"].contains(&it)) {
            port.reject("protocol", "give tcp, udp or udp,tcp");
        }
        let name = port.optional::<String>("name");
        if name.as_ref().is_some_and(|name| name.len() > 63) {
            port.reject("name", "give at most 63 characters");
        }
        let variable = |name: String| Vec::from_iter(name.split('-').map(variable_name)).join("-");
        name.map(|name| format!("PORT_{}", variable(name))).unwrap_or_default()
    });
    if variables.is_empty() {
        variables.resize(numbers.len(), String::new());
        let definition = |port| json!({"port": port, "protocol": "tcp"});
        app.keep("portDefinitions", Vec::from_iter(numbers.iter().map(definition)));
    } else if ![0, variables.len()].contains(&numbers.len()) {
        app.reject("ports", "it differs from `portDefinitions`; give only one of them");
    }
    if variables.len() > limits::PORTS as usize {
        app.reject("portDefinitions", format!("give at most {}", limits::PORTS));
    }
    let defined = app.kept["portDefinitions"].as_array().into_iter().flatten();
    let numbers = Vec::from_iter(defined.map(|it| it["port"].as_u64().unwrap_or(0) as u32));
    if are_required && (0..numbers.len()).any(|at| numbers[at] > 0 && numbers[..at].contains(&numbers[at])) {
        app.reject("portDefinitions", "with `requirePorts`, give each number once");
    }
    app.keep("ports", numbers.clone());
    service.ports = variables.len() as u32;
    AppPorts { variables, numbers, are_required }
}
