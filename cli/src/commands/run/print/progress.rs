//! The progress bar on a terminal's stderr. Output erases it, and the next tick draws it again.

use std::time::Duration;

use indicatif::{HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::output::sink::Sink;

pub const TICK: Duration = Duration::from_millis(100);

/// How far a job has got.
pub struct RunProgress {
    pub name: Option<String>,
    pub finished: u64,
    pub unsuccessful: u64,
    pub total: Option<u64>,
    pub took: Duration,
}

pub fn draw(&RunProgress { ref name, finished, unsuccessful, total, took }: &RunProgress, sink: &mut Sink) {
    if !sink.has_room_for_bar() {
        sink.bar = None;
        return;
    }
    let rate = finished as f64 / took.as_secs_f64();
    let left = total
        .and_then(|total| Duration::try_from_secs_f64(total.saturating_sub(finished) as f64 / rate).ok());
    let left = left.map(|left| format!(", {} left", HumanDuration(left))).unwrap_or_default();
    let failed = if unsuccessful > 0 { format!(", {unsuccessful} failed") } else { String::new() };
    let bar = sink.bar.get_or_insert_with(|| {
        ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
            .with_finish(ProgressFinish::AndClear)
            .with_prefix(name.as_ref().map(|name| format!("{} ", name.escape_debug())).unwrap_or_default())
    });
    let layout =
        if total.is_some() { "{prefix}{wide_bar} {pos}/{len} {msg}" } else { "{prefix}{pos} tasks, {msg}" };
    bar.set_style(ProgressStyle::with_template(layout).expect("both layouts are valid"));
    bar.update(|state| {
        state.set_pos(finished);
        if let Some(total) = total {
            state.set_len(total);
        }
    });
    bar.set_message(format!("{rate:.0}/s{left}{failed}"));
}
