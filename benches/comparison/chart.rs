//! Latency against throughput, a line for each system.

use std::path::Path;

use anyhow::{Result, ensure};
use plotters::prelude::*;

use crate::cases::fixed_rate::CURVE_ROW;
use crate::report::Report;
use crate::systems;

/// Okabe and Ito's colours, which most colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(86, 180, 233),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];
const SIZE: (u32, u32) = (960, 480);
/// The legend stands beside the lines, so that it hides none.
const LEGEND_WIDTH: u32 = 170;
const FONT: (&str, u32) = ("sans-serif", 16);

pub fn write(path: &Path, report: &Report) -> Result<()> {
    let points = |name| {
        let own = (report.figures.iter())
            .filter(|(system, figure)| *system == name && figure.row.starts_with(CURVE_ROW));
        let point = |figure: &crate::report::Figure| {
            Some((figure.value, figure.latencies_us.as_ref()?.value_at_quantile(0.99) as f64 / 1e3))
        };
        Vec::from_iter(own.filter_map(|(_, figure)| point(figure)))
    };
    let curves = systems::ALL.iter().map(|system| (system, points(system.name())));
    let curves: Vec<_> = curves.filter(|(_, points)| !points.is_empty()).collect();
    ensure!(!curves.is_empty(), "the curve case gave no figures");
    let all = || curves.iter().flat_map(|(_, points)| points);
    let range = |of: fn(&(f64, f64)) -> f64| {
        (all().map(of).fold(f64::MAX, f64::min) / 1.3..all().map(of).fold(0.0, f64::max) * 1.3)
            .log_scale()
    };

    let area = SVGBackend::new(path, SIZE).into_drawing_area();
    area.fill(&WHITE)?;
    let (plot, legend) = area.split_horizontally(SIZE.0 - LEGEND_WIDTH);
    let mut chart = ChartBuilder::on(&plot)
        .margin(16)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(range(|point| point.0), range(|point| point.1))?;
    let plain = |number: &f64| number.to_string();
    (chart.configure_mesh().label_style(FONT).light_line_style(TRANSPARENT))
        .x_desc("Puts served a second")
        .y_desc("p99 latency, ms")
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .draw()?;
    for (((system, points), colour), y) in curves.iter().zip(COLOURS).zip((24..).step_by(20)) {
        let style = colour.filled().stroke_width(2);
        let prefix = if system.is_ringkeep() { "Ringkeep on " } else { "" };
        chart.draw_series(LineSeries::new(points.iter().copied(), style).point_size(3))?;
        legend.draw(&PathElement::new([(0, y), (20, y)], style))?;
        legend.draw(&Text::new(format!("{prefix}{}", system.name()), (28, y - 5), FONT))?;
    }
    Ok(area.present()?)
}
