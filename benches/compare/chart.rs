//! The ratios as bars on a logarithmic axis: to the left where maypole is cheaper, and to the right where it is dearer.

use super::figures::{Row, median};

const WIDTH: f64 = 760.0;
/// Where a ratio of 1 is.
const LEVEL: f64 = 540.0;
const BAR: f64 = 16.0;
const TOP: f64 = 52.0;

pub struct Axis {
    /// How much further to the right twice the ratio is.
    doubling: f64,
    /// The bar of a ratio beyond these is cut short.
    least: f64,
    most: f64,
    marks: &'static [(f64, &'static str)],
}

pub const WIDE: Axis = Axis {
    doubling: 56.0,
    least: 1.0 / 64.0,
    most: 8.0,
    marks: &[(1.0 / 64.0, "1/64"), (1.0 / 16.0, "1/16"), (0.25, "1/4"), (1.0, "1"), (4.0, "4")],
};

pub const NARROW: Axis =
    Axis { doubling: 160.0, least: 0.4, most: 2.1, marks: &[(0.5, "1/2"), (1.0, "1"), (2.0, "2")] };

impl Axis {
    fn x_of(&self, ratio: f64) -> f64 {
        LEVEL + ratio.clamp(self.least, self.most).log2() * self.doubling
    }
}

fn text(x: f64, y: f64, anchor: &str, style: &str, words: &str) -> String {
    format!("<text x='{x:.0}' y='{y:.0}' text-anchor='{anchor}' {style}>{words}</text>\n")
}

pub fn draw<'a>(rows: impl IntoIterator<Item = &'a Row>, axis: &Axis) -> String {
    let mut bars = String::new();
    let mut y = TOP;
    for row in rows {
        bars += &text(12.0, y + 12.0, "start", "font-weight='bold'", &row.work);
        for (peer, ratios) in row.ratios() {
            let ratio = median(&ratios);
            let end = axis.x_of(ratio);
            let colour = if ratio > 1.0 { "#c2571a" } else { "#1d7a50" };
            let left = end.min(LEVEL);
            let width = (end - LEVEL).abs().max(1.0);
            bars +=
                &format!("<rect x='{left:.1}' y='{:.0}' width='{width:.1}' height='12' fill='{colour}'/>\n", y + 2.0);
            bars += &text(125.0, y + 12.0, "start", "fill='#555'", peer);
            bars += &text(end.max(LEVEL) + 6.0, y + 12.0, "start", "", &format!("{ratio:.2}"));
            y += BAR;
        }
        bars += &format!("<path d='M12 {}H{}' stroke='#e4e4e4'/>\n", y + 4.0, WIDTH - 12.0);
        y += 8.0;
    }
    let mut frame =
        text(12.0, 22.0, "start", "font-size='15'", "maypole's cost divided by each peer's: left of 1 it is cheaper");
    for &(ratio, label) in axis.marks {
        frame += &format!("<path d='M{} {TOP}V{y}' stroke='#ccc'/>\n", axis.x_of(ratio));
        frame += &text(axis.x_of(ratio), TOP - 6.0, "middle", "fill='#555'", label);
    }
    let size = format!("width='{WIDTH}' height='{}' font-family='sans-serif' font-size='12'", y + 6.0);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' {size}>\n<rect width='100%' height='100%' fill='white'/>\n{frame}{bars}</svg>\n"
    )
}
