//! What Marathon says of itself.

use serde_json::{Value, json};

/// The release of Marathon whose API this is. Clients choose between its spellings by that.
const VERSION: &str = "1.11.0";

/// As `HOST:PORT`. Only a leader answers requests.
pub(super) fn leader(master_info: &Value) -> &str {
    master_info["pid"].as_str().and_then(|pid| pid.strip_prefix("master@")).unwrap_or_default()
}

pub(super) fn info(master_info: &Value) -> Value {
    let leader = leader(master_info);
    json!({
        "name": "marathon", "version": VERSION, "buildref": concat!("kaon ", env!("CARGO_PKG_VERSION")),
        "elected": true, "leader": leader, "frameworkId": "marathon",
        "marathon_config": {
            "master": leader, "framework_name": "marathon", "hostname": master_info["hostname"], "executor": "//cmd",
            "features": [],
        },
        "zookeeper_config": {}, "http_config": {"http_port": master_info["port"]},
    })
}
