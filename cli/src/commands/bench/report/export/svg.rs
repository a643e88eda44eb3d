//! A plot: each command's histogram, over an axis that its comparison shares.

use crate::commands::bench::report::format::{Axis, Presentation, escape_xml};
use crate::commands::bench::report::terminal::heading;
use crate::commands::bench::report::{BenchReport, CommandResult};

const WIDTH: f64 = 800.0;
const MARGIN: f64 = 50.0;
const BINS: usize = 80;
const BAR_HEIGHT: f64 = 60.0;
const MAX_LABEL_CHARS: usize = 70;
const COLORS: [&str; 5] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"];

/// Shapes, drawn from the top down.
#[derive(Default)]
struct Plot {
    shapes: String,
    y: f64,
    presentation: Presentation,
}

pub fn render(report: &BenchReport) -> String {
    let mut plot = Plot { presentation: report.presentation, ..Plot::default() };
    for entries in report.groups() {
        plot.comparison(entries);
    }
    let (width, height) = (WIDTH + 2.0 * MARGIN, plot.y + 20.0);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\" \
         font-family=\"sans-serif\" font-size=\"13\" role=\"img\">\n<title>Histograms of the samples</title>\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n{}</svg>\n",
        plot.shapes
    )
}

impl Plot {
    fn comparison(&mut self, entries: &[CommandResult]) {
        let axis = Axis::of(entries);
        self.y += 32.0;
        self.text(0.0, "fill=\"#555\"", &heading(&entries[0]));
        for (entry, color) in entries.iter().zip(COLORS.iter().cycle()) {
            self.histogram(entry, &axis, color);
        }
        self.y += 18.0;
        for position in [0.0, 0.25, 0.5, 0.75, 1.0] {
            let label = self.presentation.amount(axis.value_at(position), &entries[0].unit);
            self.text(position, "text-anchor=\"middle\" fill=\"#555\"", &label);
        }
    }

    fn histogram(&mut self, entry: &CommandResult, axis: &Axis, color: &str) {
        self.y += 26.0;
        let cut = if entry.title.chars().count() > MAX_LABEL_CHARS { "…" } else { "" };
        self.text(0.0, "font-weight=\"bold\"", &format!("{:.MAX_LABEL_CHARS$}{cut}", entry.title));
        let ratio =
            entry.ratio.as_ref().map(|it| format!(", {:.3}×, {}", it.value, it.word(entry.is_time())));
        self.text(
            1.0,
            "text-anchor=\"end\"",
            &format!(
                "median {}{}",
                self.presentation.amount(entry.value, &entry.unit),
                ratio.unwrap_or_default()
            ),
        );
        self.y += BAR_HEIGHT + 10.0;
        for (bin, height) in
            axis.heights(&entry.samples, BINS).into_iter().enumerate().filter(|it| it.1 > 0.0)
        {
            self.bar(
                bin as f64 / BINS as f64,
                WIDTH / BINS as f64 - 1.0,
                (height * BAR_HEIGHT).max(2.0),
                color,
            );
        }
        self.bar(0.0, WIDTH, 1.0, "#999");
        self.bar(axis.position(entry.value), 1.5, BAR_HEIGHT + 4.0, "black");
    }

    fn bar(&mut self, position: f64, width: f64, height: f64, color: &str) {
        let (x, y) = (MARGIN + position * WIDTH, self.y - height);
        self.shapes += &format!(
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width}\" height=\"{height:.1}\" fill=\"{color}\"/>\n"
        );
    }

    fn text(&mut self, position: f64, style: &str, text: &str) {
        let text = escape_xml(text);
        self.shapes +=
            &format!("<text x=\"{}\" y=\"{}\" {style}>{text}</text>\n", MARGIN + position * WIDTH, self.y);
    }
}
