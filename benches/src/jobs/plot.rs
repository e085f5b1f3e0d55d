//! Draws each job's speed against the memory that it held, as an SVG file.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::{Rival, Rounds};
use crate::plot::{BLUE, GREEN, ORANGE};

const COLOURS: [(Rival, RGBColor); 4] = [
    (Rival::Hugepaged, BLUE),
    (Rival::AllHuge, ORANGE),
    (Rival::GlibcSwitch, GREEN),
    (Rival::Control, RGBColor(128, 128, 128)),
];

pub fn draw(path: &Path, results: &[(&str, Rounds)]) -> Result<()> {
    let points = |rival| {
        results.iter().filter_map(move |(name, rounds)| {
            let at = (rounds.peak(rival)?.median, rounds.speed(rival, Rival::Nothing)?.median);
            Some((name.trim_start_matches("job:"), at))
        })
    };
    let range = |axis: fn((f64, f64)) -> f64| {
        let all = COLOURS.iter().flat_map(|&(rival, _)| points(rival)).map(|(_, at)| axis(at));
        let (low, high) = all.fold((1.0, 1.0), |(low, high), it| (it.min(low), it.max(high)));
        low - 0.02..high + 0.04
    };

    let canvas = SVGBackend::new(path, (960, 600)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Jobs from start to end, against no daemon: medians", ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(45)
        .y_label_area_size(60)
        .build_cartesian_2d(range(|at| at.0), range(|at| at.1))?;
    (chart.configure_mesh().max_light_lines(0).label_style(("sans-serif", 15)))
        .x_desc("Peak RSS")
        .y_desc("Speed")
        .draw()?;
    for (rival, colour) in COLOURS {
        let dot = move |at| Circle::new(at, 4, colour.filled());
        let labelled = points(rival).map(|(name, at)| {
            let font = ("sans-serif", 12).into_font().color(&colour);
            EmptyElement::at(at) + dot((0, 0)) + Text::new(name.to_owned(), (6, -6), font)
        });
        chart.draw_series(labelled)?.label(rival.name()).legend(dot);
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperRight))
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(canvas.present()?)
}
