//! The rates as bars, with a scale for each comparison.

use crate::outcome::{Outcome, thousands};

const LINE: usize = 20;
const LABELS: f64 = 400.0;
const BARS: f64 = 360.0;

/// Returns an SVG file.
pub fn draw(outcomes: &[Outcome]) -> String {
    let mut body = String::new();
    let mut y = 0;
    for Outcome { title, rows, .. } in outcomes {
        y += 3 * LINE / 2;
        body += &format!("<text x='10' y='{y}' font-weight='bold'>{title}</text>\n");
        let fastest = rows.iter().map(|row| row.median_rate()).fold(0.0, f64::max);
        for row in rows {
            y += LINE;
            let label = row.contender.label();
            let rate = row.median_rate();
            let width = BARS * rate / fastest;
            let colour = if row.contender.is_ours { "#0b6bcb" } else { "#9aa0a6" };
            body += &format!(
                "<text x='20' y='{y}'>{label}</text>\
                 <rect x='{LABELS}' y='{}' width='{width:.0}' height='14' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{}k/s</text>\n",
                y - 12,
                LABELS + width + 6.0,
                thousands(rate)
            );
        }
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' \
         font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        LABELS + BARS + 80.0,
        y + LINE
    )
}
