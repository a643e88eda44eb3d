//! A plot: each command's histogram, over an axis that its comparison shares.

use crate::commands::bench::report::{Entry, Report};
use crate::commands::bench::terminal::heading;
use crate::commands::bench::units::{Axis, time};
use crate::output::sink::plain;

const WIDTH: f64 = 800.0;
const MARGIN: f64 = 50.0;
const BINS: usize = 80;
const BAR_HEIGHT: f64 = 60.0;
const MOST_LABEL_CHARS: usize = 70;
const COLORS: [&str; 5] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"];

/// Shapes, drawn from the top down.
#[derive(Default)]
struct Plot {
    shapes: String,
    y: f64,
}

pub fn render(report: &Report) -> String {
    let mut plot = Plot::default();
    report.comparisons().for_each(|entries| plot.comparison(entries));
    let (width, height) = (WIDTH + 2.0 * MARGIN, plot.y + 20.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"sans-serif\" font-size=\"13\" role=\"img\">\n<title>Histograms of wall time</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        plot.shapes
    )
}

impl Plot {
    fn comparison(&mut self, entries: &[Entry]) {
        let axis = Axis::of(entries);
        self.y += 32.0;
        self.text(0.0, "fill=\"#555\"", &heading(&entries[0]));
        entries
            .iter()
            .zip(COLORS.iter().cycle())
            .for_each(|(entry, color)| self.histogram(entry, &axis, color));
        self.y += 18.0;
        for place in [0.0, 0.25, 0.5, 0.75, 1.0] {
            self.text(place, "text-anchor=\"middle\" fill=\"#555\"", &time(axis.seconds_at(place)));
        }
    }

    fn histogram(&mut self, entry: &Entry, axis: &Axis, color: &str) {
        self.y += 26.0;
        let cut = if entry.command.chars().count() > MOST_LABEL_CHARS { "…" } else { "" };
        self.text(0.0, "font-weight=\"bold\"", &format!("{:.MOST_LABEL_CHARS$}{cut}", entry.command));
        let ratio =
            entry.ratio.as_ref().map(|it| format!(", {:.3}×, {}", it.value, it.verdict.replace('_', " ")));
        self.text(
            1.0,
            "text-anchor=\"end\"",
            &format!("median {}{}", time(entry.median), ratio.unwrap_or_default()),
        );
        self.y += BAR_HEIGHT + 10.0;
        for (bin, height) in axis.heights(&entry.times, BINS).into_iter().enumerate().filter(|it| it.1 > 0.0)
        {
            self.bar(
                bin as f64 / BINS as f64,
                WIDTH / BINS as f64 - 1.0,
                (height * BAR_HEIGHT).max(2.0),
                color,
            );
        }
        self.bar(0.0, WIDTH, 1.0, "#999");
        self.bar(axis.place(entry.median), 1.5, BAR_HEIGHT + 4.0, "black");
    }

    fn bar(&mut self, place: f64, width: f64, height: f64, color: &str) {
        let (x, y) = (MARGIN + place * WIDTH, self.y - height);
        self.shapes += &format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width}\" height=\"{height:.1}\" fill=\"{color}\"/>\n"
        );
    }

    fn text(&mut self, place: f64, style: &str, text: &str) {
        let text = legible(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        self.shapes +=
            &format!("<text x=\"{}\" y=\"{}\" {style}>{text}</text>\n", MARGIN + place * WIDTH, self.y);
    }
}

/// Without the characters that XML forbids.
pub fn legible(text: &str) -> String {
    plain(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}
