//! The progress bar on a terminal's stderr. It steps aside for output, and returns at its next tick.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use super::tally::Tally;
use crate::sink::Sink;

const TICK: Duration = Duration::from_millis(100);

pub struct Progress {
    started: Instant,
    /// Absent where no bar is ever shown.
    pub next_tick: Option<Instant>,
}

impl Progress {
    pub fn new(is_wanted: bool, started: Instant) -> Self {
        let next_tick = (is_wanted && std::io::stderr().is_terminal()).then(|| started + TICK);
        Self { started, next_tick }
    }

    /// Draws the bar if that is due, unless it would wipe out a line that a task left open.
    pub fn tick(&mut self, tally: &Tally, total: Option<u64>, sink: &mut Sink) {
        let Some(now) = self.next_tick.and_then(|due| Some(Instant::now()).filter(|&now| now >= due)) else {
            return;
        };
        self.next_tick = Some(now + TICK);
        if sink.is_mid_line {
            return;
        }
        let (done, took) = (tally.finished(), now - self.started);
        let rate = done as f64 / took.as_secs_f64();
        let mut message = format!("{rate:.0}/s");
        if let Some(left) =
            total.and_then(|total| Duration::try_from_secs_f64(total.saturating_sub(done) as f64 / rate).ok())
        {
            message += &format!(", {} left", indicatif::HumanDuration(left));
        }
        if tally.unsuccessful() > 0 {
            message += &format!(", {} failed", tally.unsuccessful());
        }
        let bar = sink.bar.get_or_insert_with(|| {
            ProgressBar::with_draw_target(None, ProgressDrawTarget::stderr())
                .with_finish(ProgressFinish::AndClear)
        });
        let layout = if total.is_some() { "{wide_bar} {pos}/{len} {msg}" } else { "{pos} tasks, {msg}" };
        bar.set_style(ProgressStyle::with_template(layout).expect("both layouts are valid"));
        bar.update(|state| {
            state.set_pos(done);
            total.inspect(|&total| state.set_len(total));
        });
        bar.set_message(message);
    }
}
