//! The host's memory over time, as a line for each contender.

use crate::host::WATCH_SECONDS;

const COLOURS: [&str; 4] = ["#0b6bcb", "#12a594", "#8e4ec6", "#f5a623"];

/// Returns an SVG file.
pub fn draw(timelines: &[(&str, &[(f64, f64)])]) -> String {
    let x = |seconds: f64| 140.0 + 30.0 * seconds;
    let y = |mib: f64| 320.0 - mib / 4.0;
    let mut body = String::from(
        "<text x='50' y='22' font-weight='bold'>The host's MiB, after a guest frees 1 GiB</text>\n",
    );
    for mib in (0..=1024).step_by(256) {
        let y = y(mib.into());
        body +=
            &format!("<path d='M50 {y}H620' stroke='#ddd'/><text x='10' y='{y}'>{mib}</text>\n");
    }
    for seconds in (0..=WATCH_SECONDS as u8).step_by(2) {
        body += &format!("<text x='{}' y='345'>{seconds} s</text>\n", x(seconds.into()) - 4.0);
    }
    for (((name, timeline), colour), line) in timelines.iter().zip(COLOURS).zip((70..).step_by(20))
    {
        let mut points: Vec<_> =
            timeline.iter().map(|&(at, mib)| (x(at).round(), y(mib).round())).collect();
        points.dedup();
        let points: String = points.iter().map(|(x, y)| format!("{x},{y} ")).collect();
        let style = format!("fill='none' stroke='{colour}' stroke-width='2'");
        body += &format!(
            "<polyline points='{points}' {style}/>\n<path d='M640 {line}h30' {style}/>\
             <text x='676' y='{}'>{name}</text>\n",
            line + 4
        );
    }
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='890' height='360' font-family='sans-serif' \
         font-size='13'>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"
    )
}
