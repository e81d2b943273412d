//! A sweep as SVG: containment above, and the time that it costs below.

use crate::Summary;

const LEFT: f64 = 70.0;
const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 170.0;
const COLOURS: [&str; 2] = ["#b5261e", "#1765ab"];

/// One rule's results, by the swept value.
pub struct Series {
    pub rule: &'static str,
    pub points: Vec<(f64, Summary)>,
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

/// `read` gives a value, and the ends of its interval.
fn panel(all: &[Series], top: f64, title: &str, read: impl Fn(&Summary) -> [f64; 3]) -> String {
    let points = || all.iter().flat_map(|it| &it.points);
    let (least, most) =
        points().fold((f64::MAX, f64::MIN), |(least, most), it| (least.min(it.0), most.max(it.0)));
    let highest = points().map(|it| read(&it.1)[2]).fold(1.0, f64::max).ceil();
    let x = |value: f64| LEFT + WIDTH * (value - least) / (most - least).max(f64::EPSILON);
    let y = |value: f64| top + HEIGHT * (1.0 - value / highest);
    let mut svg = text(LEFT, top - 14.0, "start", title);
    for level in (0..=4).map(|quarter| highest * f64::from(quarter) / 4.0) {
        svg += &format!(r##"<path d="M{LEFT} {:.1}h{WIDTH}" stroke="#ddd"/>"##, y(level));
        svg += &text(LEFT - 10.0, y(level) + 4.0, "end", &level.to_string());
    }
    for (value, _) in all.iter().take(1).flat_map(|it| &it.points) {
        svg += &text(x(*value), top + HEIGHT + 18.0, "middle", &value.to_string());
    }
    for (series, colour) in all.iter().zip(COLOURS) {
        let (mut line, mut marks) = (String::new(), String::new());
        for (value, summary) in &series.points {
            let (x, [middle, low, high]) = (x(*value), read(summary).map(y));
            line += &format!("{x:.1},{middle:.1} ");
            marks += &format!(
                r#"<circle cx="{x:.1}" cy="{middle:.1}" r="2.5"/><path d="M{x:.1} {low:.1}V{high:.1}"/>"#
            );
        }
        svg += &format!(
            r#"<g stroke="{colour}" fill="{colour}"><polyline fill="none" points="{line}"/>{marks}</g>"#
        );
    }
    svg
}

pub fn plot(axis: &'static str, all: &[Series]) -> String {
    let contained = panel(all, 40.0, "Contained (%), with 95% intervals", |it| {
        [it.containment_rate, it.confidence_interval[0], it.confidence_interval[1]]
            .map(|it| it * 100.0)
    });
    let running = panel(all, 280.0, "Mean time to the stop (s)", |it| {
        [it.mean_time_to_stop_s.unwrap_or(0.0); 3]
    });
    let key = |((series, colour), x): ((&Series, &str), f64)| {
        format!(r#"<g fill="{colour}">{}</g>"#, text(x, 26.0, "end", &format!("● {}", series.rule)))
    };
    let keys: String = all.iter().zip(COLOURS).zip([510.0, 590.0]).map(key).collect();
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 630 510" font-family="sans-serif" font-size="13"><rect width="630" height="510" fill="white"/>{contained}{running}{keys}{}</svg>"#,
        text(LEFT + WIDTH / 2.0, 495.0, "middle", axis)
    )
}
