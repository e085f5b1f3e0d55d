//! Draws each peer's steady speed against 4 KiB pages, as an SVG file.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use crate::{
    comparison::{Comparison, RSS_BYTES, STEADY_RATE},
    peer::Peer,
};

// Okabe and Ito's colours, which the colour-blind can tell apart.
pub const BLUE: RGBColor = RGBColor(0, 114, 178);
pub const ORANGE: RGBColor = RGBColor(230, 159, 0);
pub const GREEN: RGBColor = RGBColor(0, 158, 115);
const BARS: [(Peer, RGBColor); 4] = [
    (Peer::Hugepaged, BLUE),
    (Peer::AllHuge, ORANGE),
    (Peer::Floor, GREEN),
    (Peer::Khugepaged, RGBColor(204, 121, 167)),
];
const BAR_WIDTH: f64 = 0.2;

pub fn draw(path: &Path, results: &[(&str, Comparison)]) -> Result<()> {
    let speeds = |peer| {
        results.iter().zip(0u8..).filter_map(move |((_, comparison), place)| {
            Some((f64::from(place), comparison, comparison.ratio(peer, Peer::Base, STEADY_RATE)?))
        })
    };
    let all = || BARS.iter().flat_map(|&(peer, _)| speeds(peer)).map(|(.., speed)| speed);
    let low = all().fold(1.0, |low, speed| speed.min.min(low)) - 0.05;
    let high = all().fold(1.0, |high, speed| speed.max.max(high)) + 0.15;

    let canvas = SVGBackend::new(path, (960, 400)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Steady speed against 4 KiB pages: median and range", ("sans-serif", 20))
        .margin(10)
        .x_label_area_size(30)
        .y_label_area_size(45)
        .build_cartesian_2d(-0.5..results.len() as f64 - 0.5, low..high)?;
    let name = |place: &f64| {
        let result = results
            .iter()
            .zip(0u8..)
            .find(|&(_, index)| f64::from(index) == *place)
            .map(|(result, _)| result);
        result.map_or("", |(name, _)| name).to_owned()
    };
    (chart.configure_mesh().disable_x_mesh().max_light_lines(0).label_style(("sans-serif", 15)))
        .x_labels(results.len() + 1)
        .x_label_formatter(&name)
        .draw()?;
    for ((peer, colour), offset) in BARS.into_iter().zip([-2.0, -1.0, 0.0, 1.0]) {
        let left = |place| place + offset * BAR_WIDTH;
        let bars = speeds(peer).map(|(place, _, speed)| {
            let corners = [(left(place), 1.0), (left(place) + BAR_WIDTH, speed.median)];
            Rectangle::new(corners, colour.filled())
        });
        let swatch = move |(x, y)| Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled());
        chart.draw_series(bars)?.label(peer.to_string()).legend(swatch);
        chart.draw_series(speeds(peer).map(|(place, _, speed)| {
            let middle = left(place) + BAR_WIDTH / 2.0;
            PathElement::new([(middle, speed.min), (middle, speed.max)], BLACK)
        }))?;
        chart.draw_series(speeds(peer).filter_map(|(place, comparison, speed)| {
            let rss = comparison
                .ratio(peer, Peer::Base, RSS_BYTES)
                .filter(|_| comparison.bloats(peer))?;
            let at = (left(place), speed.max + 0.06 + 0.03 * offset);
            Some(Text::new(
                format!("{:.1}x RSS", rss.median),
                at,
                ("sans-serif", 13).into_font().color(&colour),
            ))
        }))?;
    }
    (chart.configure_series_labels().position(SeriesLabelPosition::UpperRight))
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(canvas.present()?)
}
