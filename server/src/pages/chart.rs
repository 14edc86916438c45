//! Draws bars and lines as SVG.

use std::fmt::Write;

use askama::Template;
use askama::filters::HtmlSafe;

/// The size of the plot, in the SVG's units.
const WIDTH: f64 = 480.0;
const HEIGHT: f64 = 110.0;

/// One bar, or one point of a line.
pub struct Sample {
    pub value: f64,
    /// What the sample shows when it is pointed at.
    pub title: String,
    /// A point of a failed run is drawn as a cross.
    pub has_failed: bool,
}

#[derive(Default, Template)]
#[template(path = "parts/chart.html")]
pub struct Chart {
    /// What the chart shows, for those who cannot see it.
    description: String,
    /// The labels of the highest value, and of the first and the last sample.
    labels: [String; 3],
    class: &'static str,
    shapes: Vec<Shape>,
    line: String,
}

impl HtmlSafe for Chart {}

struct Shape {
    path: String,
    class: &'static str,
    title: String,
}

/// A small line without axes, for a table's row.
#[derive(Template)]
#[template(path = "parts/sparkline.html")]
pub struct Sparkline {
    description: String,
    line: String,
    crosses: String,
}

impl HtmlSafe for Sparkline {}

pub fn highest(samples: &[Sample]) -> f64 {
    samples.iter().map(|sample| sample.value).fold(0.0, f64::max)
}

/// Places each sample in the middle of its share of the width, with `top` at the upper edge.
fn points(
    samples: &[Sample],
    top: f64,
    [width, height]: [f64; 2],
) -> impl Iterator<Item = (f64, f64, &Sample)> {
    let step = width / samples.len() as f64;
    let y = move |value: f64| height - height * value / top.max(f64::MIN_POSITIVE);
    samples
        .iter()
        .enumerate()
        .map(move |(position, sample)| ((position as f64 + 0.5) * step, y(sample.value), sample))
}

fn polyline<'a>(points: impl Iterator<Item = (f64, f64, &'a Sample)>) -> String {
    points.fold(String::new(), |mut line, (x, y, _)| {
        write!(line, "{x:.1},{y:.1} ").ok();
        line
    })
}

fn cross(x: f64, y: f64) -> String {
    format!("M{x:.1} {y:.1}m-3 -3l6 6m0 -6l-6 6")
}

impl Chart {
    pub fn bars(
        description: String,
        class: &'static str,
        samples: &[Sample],
        top: f64,
        labels: [String; 3],
    ) -> Self {
        let width = (0.8 * WIDTH / samples.len() as f64).min(40.0);
        let bar = |(x, y, sample): (f64, f64, &Sample)| Shape {
            path: format!("M{:.1} {HEIGHT}V{y:.1}h{width:.1}V{HEIGHT}z", x - width / 2.0),
            class: "bar",
            title: sample.title.clone(),
        };
        let shapes = points(samples, top, [WIDTH, HEIGHT]).map(bar).collect();
        Self { description, labels, class, shapes, ..Self::default() }
    }

    pub fn line(description: String, samples: &[Sample], labels: [String; 3]) -> Self {
        let points = || points(samples, highest(samples), [WIDTH, HEIGHT]);
        let mark = |(x, y, sample): (f64, f64, &Sample)| Shape {
            // A stroke of no length, with round ends, is a dot.
            path: if sample.has_failed { cross(x, y) } else { format!("M{x:.1} {y:.1}h0") },
            class: if sample.has_failed { "cross" } else { "dot" },
            title: sample.title.clone(),
        };
        Self {
            description,
            labels,
            class: "blue",
            shapes: points().map(mark).collect(),
            line: polyline(points()),
        }
    }
}

impl Sparkline {
    pub fn of(description: String, samples: &[Sample]) -> Self {
        let points = || points(samples, highest(samples), [200.0, 22.0]);
        let crosses =
            points().filter(|(.., sample)| sample.has_failed).map(|(x, y, _)| cross(x, y)).collect();
        Self { description, line: polyline(points()), crosses }
    }
}
