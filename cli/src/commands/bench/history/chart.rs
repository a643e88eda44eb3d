//! One trend as SVG: its values over the commits, its levels and changes, and beside them each level's distribution.

use std::fmt::Write;
use std::ops::Range;

use kaon_stats::SeriesSummary;

use super::trend::{History, Trend};
use crate::commands::bench::git::short;
use crate::commands::bench::report::format::escape_xml;

const WIDTH: f64 = 960.0;
const HEIGHT: f64 = 220.0;
/// The edges of the plot.
const LEFT: f64 = 110.0;
const RIGHT: f64 = 840.0;
const TOP: f64 = 26.0;
const BOTTOM: f64 = 192.0;
const BINS: usize = 28;
/// A change's label needs this much room.
const LABEL_WIDTH: f64 = 56.0;

struct Chart<'a> {
    trend: &'a Trend,
    /// The values at the bottom and at the top. Outliers beyond them are drawn at the edge.
    range: (f64, f64),
    svg: String,
}

pub fn render(history: &History, trend: &Trend) -> String {
    let mut chart = Chart { trend, range: value_range(trend), svg: String::new() };
    chart.axes(history);
    chart.band();
    chart.values();
    chart.levels();
    chart.distributions();
    let label = escape_xml(&format!(
        "{}: {} commits, {} changes",
        trend.title(),
        trend.points.len(),
        trend.changes.len()
    ));
    format!(
        r#"<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{label}" tabindex="0" data-left="{LEFT}" data-right="{RIGHT}">{}<path class="cursor" d="M0 {TOP}V{BOTTOM}" visibility="hidden"/></svg>"#,
        chart.svg
    )
}

/// The points of each level.
fn stretches(trend: &Trend) -> Vec<Range<usize>> {
    let bounds = Vec::from_iter(
        [0].into_iter().chain(trend.changes.iter().map(|it| it.at)).chain([trend.points.len()]),
    );
    bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

fn summary(trend: &Trend, stretch: Range<usize>) -> SeriesSummary {
    SeriesSummary::of(&Vec::from_iter(trend.points[stretch].iter().map(|point| point.value)))
}

/// It holds every level without its outliers, and always the latest value.
fn value_range(trend: &Trend) -> (f64, f64) {
    let (mut low, mut high) = (trend.latest().value, trend.latest().value);
    for stretch in stretches(trend) {
        let summary = summary(trend, stretch);
        let (lower, upper) = summary.fences();
        (low, high) =
            (low.min(summary.percentile(0.0).max(lower)), high.max(summary.percentile(100.0).min(upper)));
    }
    let margin = ((high - low) * 0.1).max(high * trend.key.metric.least_change()).max(1e-300);
    ((low - margin).max(0.0), high + margin)
}

impl Chart<'_> {
    /// Each point has the middle of an equal share of the width.
    fn x(&self, place: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * (place + 0.5) / self.trend.points.len() as f64
    }

    fn y(&self, value: f64) -> f64 {
        let (low, high) = self.range;
        BOTTOM - (BOTTOM - TOP) * ((value - low) / (high - low)).clamp(0.0, 1.0)
    }

    fn text(&mut self, (x, y): (f64, f64), class: &str, text: &str) {
        let _ =
            write!(self.svg, r#"<text x="{x:.0}" y="{y:.0}" class="{class}">{}</text>"#, escape_xml(text));
    }

    fn path(&mut self, class: &str, path: &str) {
        let _ = write!(self.svg, r#"<path class="{class}" d="{path}"/>"#);
    }

    fn axes(&mut self, history: &History) {
        let ((low, high), trend) = (self.range, self.trend);
        for value in [low, low.midpoint(high), high] {
            let y = self.y(value);
            self.path("grid", &format!("M{LEFT} {y:.0}H{RIGHT}"));
            self.text((LEFT - 8.0, y + 4.0), "end", trend.show(value).trim_end_matches(" instructions"));
        }
        let commit = |point| history.commit(trend, point).map_or("", short);
        self.text((LEFT, BOTTOM + 18.0), "start", commit(0));
        self.text((RIGHT, BOTTOM + 18.0), "end", commit(trend.points.len() - 1));
        self.text((RIGHT + 16.0, BOTTOM + 18.0), "start", "distribution");
    }

    fn band(&mut self) {
        let mut path = String::new();
        for (place, point) in self.trend.points.iter().enumerate() {
            if let Some((low, high)) = point.band {
                let _ = write!(path, "M{:.1} {:.0}V{:.0}", self.x(place as f64), self.y(low), self.y(high));
            }
        }
        let width = ((RIGHT - LEFT) / self.trend.points.len() as f64).min(12.0);
        let _ = write!(self.svg, r#"<path class="band" stroke-width="{width:.2}" d="{path}"/>"#);
    }

    fn values(&mut self) {
        let mut path = String::new();
        for (place, point) in self.trend.points.iter().enumerate() {
            let _ = write!(path, "M{:.1} {:.1}h0", self.x(place as f64), self.y(point.value));
        }
        self.path(if self.trend.points.len() > 300 { "values many" } else { "values" }, &path);
    }

    fn levels(&mut self) {
        let trend = self.trend;
        let first = trend
            .changes
            .first()
            .map_or_else(|| summary(trend, 0..trend.points.len()).median(), |it| it.before);
        for (stretch, level) in stretches(trend)
            .into_iter()
            .zip([first].into_iter().chain(trend.changes.iter().map(|it| it.after)))
        {
            let [start, end] = [stretch.start, stretch.end].map(|place| self.x(place as f64 - 0.5));
            self.path("level", &format!("M{start:.1} {:.1}H{end:.1}", self.y(level)));
        }
        let mut labelled = f64::MIN;
        for change in &trend.changes {
            let class = if change.ratio.value > 1.0 { "worse" } else { "better" };
            let [x, earliest, latest] =
                [change.at, change.places.0, change.places.1].map(|place| self.x(place as f64 - 0.5));
            self.path(
                &format!("doubt {class}"),
                &format!("M{earliest:.1} {TOP}H{latest:.1}V{BOTTOM}H{earliest:.1}z"),
            );
            self.path(&format!("change {class}"), &format!("M{x:.1} {TOP}V{BOTTOM}"));
            if x - labelled >= LABEL_WIDTH {
                self.text((x, TOP - 8.0), &format!("middle {class}"), &trend.percent(change.ratio.value));
                labelled = x;
            }
        }
    }

    /// Histograms on the same axis: one of the latest level, over one of all earlier commits.
    fn distributions(&mut self) {
        let (earlier, latest) =
            self.trend.points.split_at(self.trend.changes.last().map_or(0, |change| change.at));
        let height = (BOTTOM - TOP) / BINS as f64;
        for (class, points) in [("earlier", earlier), ("current", latest)] {
            let mut counts = [0.0; BINS];
            for point in points {
                counts[(((self.y(point.value) - TOP) / height) as usize).min(BINS - 1)] += 1.0;
            }
            let (fullest, mut path) = (counts.iter().copied().fold(1.0, f64::max), String::new());
            for (bin, count) in counts.iter().enumerate().filter(|it| *it.1 > 0.0) {
                let (y, width) = (TOP + bin as f64 * height, count / fullest * (WIDTH - RIGHT - 24.0));
                let _ = write!(path, "M{} {y:.1}h{width:.1}v{:.1}h-{width:.1}z", RIGHT + 16.0, height - 1.0);
            }
            self.path(&format!("bars {class}"), &path);
        }
    }
}
