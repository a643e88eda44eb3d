//! A daemon's log, which a thread of its own writes to stderr.

use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use tracing::{Level, Metadata};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::{FilterExt, Targets, dynamic_filter_fn};
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

/// A shard must not wait for the reader of the log, so lines are dropped once this many are unwritten.
const MAX_BUFFERED_LINES: usize = 4096;

#[derive(Clone, Copy)]
pub enum LogFormat {
    Text,
    Json,
}

impl FromStr for LogFormat {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "text" => Ok(Self::Text),
            "json" => Ok(Self::Json),
            _ => Err("give text or json"),
        }
    }
}

/// Starts logging. Dropping the guard writes the last lines.
pub fn start(level: Level, format: LogFormat) -> WorkerGuard {
    let (writer, guard) =
        NonBlockingBuilder::default().buffered_lines_limit(MAX_BUFFERED_LINES).finish(std::io::stderr());
    // Libraries are not logged, because their lines could contain the secrets that they send.
    let only_kaon = Targets::new().with_target("kaon", level);
    let layer = tracing_subscriber::fmt::layer().with_writer(writer).with_target(false);
    let layer = match format {
        LogFormat::Text => layer.boxed(),
        LogFormat::Json => layer.json().flatten_event(true).boxed(),
    };
    let filter = only_kaon.and(dynamic_filter_fn(peer_rate_limit()));
    tracing_subscriber::registry().with(layer.with_filter(filter)).init();
    guard
}

/// Limits the lines that have a `peer` field to ten a second, in bursts of up to a hundred. A peer that was dropped may
/// reconnect in a tight loop.
fn peer_rate_limit<S>() -> impl Fn(&Metadata<'_>, &Context<'_, S>) -> bool {
    const COST_MS: u64 = 100;
    const BURST_MS: u64 = 100 * COST_MS;
    let (began, spent_ms) = (Instant::now(), AtomicU64::new(0));
    move |line, _| {
        let spend = |spent: u64| {
            let now = began.elapsed().as_millis() as u64;
            (spent < now + BURST_MS).then(|| spent.max(now) + COST_MS)
        };
        line.fields().field("peer").is_none()
            || spent_ms.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_ok()
    }
}
