//! `kaon service address`.

use kaon_client::services::{Address, Services};
use kaon_client::{Stream, json};

use crate::cluster::connect::{ClusterFlags, explain, warn_when_disconnected};
use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};

pub fn print(common: &ClusterFlags, name: &str, port_index: u32, sink: &mut Sink) -> Result<u8, Failure> {
    let connected = Services::connect_for_addresses(&common.options()?);
    let connection = connected.map_err(|error| explain(error, "a service"))?.into();
    let mut services = Services::from(warn_when_disconnected(connection));
    let addresses = services.addresses(name, port_index as usize)?;
    if addresses.is_empty() {
        sink.say(&format!("service {name} has no healthy instance; `kaon service status {name}` says why"))?;
        return Ok(status::TASK_FAILED);
    }
    let line = |address: &Address| {
        if common.json {
            format!("{}\n", json::service_address(address))
        } else {
            format!("{}\n", escape_control(&address.to_string()))
        }
    };
    sink.write(Stream::Stdout, String::from_iter(addresses.iter().map(line)).as_bytes())?;
    Ok(status::SUCCESS)
}
