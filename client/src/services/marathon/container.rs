//! An app's image, volumes and ports.

use kaon_schema::limits;
use serde_json::{Value, json};

use super::fields::Fields;
use super::{Service, variable_name};
use crate::Volume;

const HOST_NETWORK: &str =
    "tasks share their host's network; leave it out, give `portDefinitions`, and listen on $PORT0";

pub(super) fn read(app: &mut Fields<'_>, service: &mut Service) {
    app.refuse(&["ipAddress"], &[], HOST_NETWORK);
    app.objects("networks", |network| {
        network.refuse(&["mode", "name", "labels"], &[json!("host")], HOST_NETWORK)
    });
    app.keep("networks", json!([{"mode": "host"}]));
    app.object("container", |container| {
        if !["DOCKER", "MESOS"].contains(&&*container.or("type", String::from("DOCKER"))) {
            container.fault("type", "give DOCKER or MESOS");
        }
        container.refuse(&["portMappings"], &[], HOST_NETWORK);
        container.refuse(&["appc"], &[], "kaon runs Docker and OCI images; give `docker.image`");
        container.refuse(&["linuxInfo"], &[], "kaon doesn't honour it; leave it out");
        service.image = container.object("docker", image).flatten();
        service.volumes = container.objects("volumes", volume);
        if service.image.is_none() && !service.volumes.is_empty() {
            container
                .fault("volumes", "kaon mounts them only with an image; name one, or use the host's paths");
        }
    });
}

fn image(docker: &mut Fields<'_>) -> Option<String> {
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
        Some(Err(why)) => docker.fault("image", why),
        None => docker.fault("image", "name one, or leave `docker` out"),
    }
    image
}

fn volume(volume: &mut Fields<'_>) -> Volume {
    volume.refuse(
        &["persistent", "external", "secret"],
        &[],
        "kaon's volumes are paths of the host; give `hostPath`",
    );
    let [source, target] = ["hostPath", "containerPath"].map(|key| {
        let path = volume.or(key, String::new());
        if !path.starts_with('/') {
            volume.fault(key, "an app has no sandbox; give an absolute path");
        }
        path.into()
    });
    let mode = volume.or("mode", String::from("RW"));
    if !["RO", "RW"].contains(&&*mode) {
        volume.fault("mode", "give RO or RW");
    }
    Volume { source, target, read_only: mode == "RO" }
}

/// Returns the variable that each port's name makes. A port's number is for load balancers, and is only kept.
pub(super) fn ports(app: &mut Fields<'_>, service: &mut Service) -> Vec<String> {
    app.refuse(&["requirePorts"], &[], "kaon chooses the host's ports; leave it out, and listen on $PORT0");
    let are_defined = app.has("portDefinitions");
    let numbers = app.take::<Vec<u16>>("ports").unwrap_or(if are_defined { Vec::new() } else { vec![0] });
    let mut variables = app.objects("portDefinitions", |port| {
        port.or("port", 0u16);
        port.optional::<std::collections::BTreeMap<_, _>>("labels");
        if !port.or("protocol", String::from("tcp")).split(',').all(|it| ["tcp", "udp"].contains(&it)) {
            port.fault("protocol", "give tcp, udp or udp,tcp");
        }
        let name = port.optional::<String>("name");
        if name.as_ref().is_some_and(|name| name.len() > 63) {
            port.fault("name", "give at most 63 characters");
        }
        name.map(|name| format!("PORT_{}", variable_name(&name))).unwrap_or_default()
    });
    if variables.is_empty() {
        variables.resize(numbers.len(), String::new());
        let definition = |port| json!({"port": port, "protocol": "tcp"});
        app.keep("portDefinitions", Vec::from_iter(numbers.iter().map(definition)));
    } else if ![0, variables.len()].contains(&numbers.len()) {
        app.fault("ports", "it differs from `portDefinitions`; give only one of them");
    }
    if variables.len() > limits::PORTS as usize {
        app.fault("portDefinitions", format!("give at most {}", limits::PORTS));
    }
    let defined = app.kept["portDefinitions"].as_array().into_iter().flatten();
    app.keep("ports", Value::from_iter(defined.map(|it| it["port"].clone())));
    service.ports = variables.len() as u32;
    variables
}
