//! Reads a service's file, in either of the two formats that `kaon service apply` takes.

use std::path::Path;

use kaon_client::BadJob;
use kaon_client::services::Service;
use kaon_runtime::state::{self, FileFault};
use serde_json::Value;

/// Reads and checks an app in JSON, or else one of kaon's own TOML files.
pub fn read_service_file(path: &Path) -> Result<Service, BadJob> {
    let text = state::read_text(path)?;
    if text.trim_start().starts_with('{') || path.extension() == Some("json".as_ref()) {
        Ok(from_json(&text).map_err(|why| FileFault::Invalid(why.to_string()).at(path))?)
    } else {
        Service::from_toml(&text, path)
    }
}

/// The app may be bare, wrapped as `GET /v2/apps/ID` gives it, or alone in a list for `PUT /v2/apps`.
fn from_json(text: &str) -> Result<Service, Box<dyn std::error::Error>> {
    let mut json: Value =
        serde_json::from_str(text).map_err(|error| format!("it is not valid JSON: {error}"))?;
    if let Some([app]) = json.as_array_mut().map(Vec::as_mut_slice) {
        json = app.take();
    }
    match json.get_mut("app").map(Value::take).unwrap_or(json) {
        Value::Object(app) if !["apps", "groups"].iter().any(|key| app.contains_key(*key)) => {
            Ok(crate::to_service(app)?)
        }
        _ => Err("it is not one app; give each app of a list or a group a file of its own".into()),
    }
}
