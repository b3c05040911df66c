//! Allocation against load, as an SVG.

use super::report::Report;

/// The edges of the plot, within a picture of 720 by 440.
const LEFT: f64 = 64.0;
const RIGHT: f64 = 690.0;
const TOP: f64 = 76.0;
const BOTTOM: f64 = 384.0;

/// `workload` is shown as text, whatever it holds.
pub fn draw(report: &Report, workload: &str) -> String {
    let load = report.load_percent;
    let x = |percent: u16| LEFT + (RIGHT - LEFT) * f64::from(percent) / f64::from(load);
    let y = |percent: f64| BOTTOM - (BOTTOM - TOP) * percent / 100.0;
    let line = |percents: &mut dyn Iterator<Item = f64>| {
        let points = (0..=load)
            .zip(percents)
            .map(|(at, percent)| format!("{:.1},{:.1}", x(at), y(percent)));
        points.collect::<Vec<_>>().join(" ")
    };
    let allocated = line(&mut report.allocated_percent_by_load.iter().copied());
    let ideal = line(&mut (0..=load).map(|at| f64::from(at.min(100))));

    let rows = (0..=100).step_by(20).map(|percent: u16| {
        let (y, label) = (y(percent.into()), LEFT - 8.0);
        format!(
            r##"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="#e3e3e3"/><text x="{label}" y="{y:.1}" dy="4" text-anchor="end">{percent}%</text>"##
        )
    });
    let step = [1, 2, 5, 10, 20, 50]
        .into_iter()
        .find(|step| load <= step * 10)
        .unwrap_or(100);
    let columns = (0..=load).step_by(step.into()).map(|percent| {
        let (x, y) = (x(percent), BOTTOM + 20.0);
        format!(r#"<text x="{x:.1}" y="{y}" text-anchor="middle">{percent}%</text>"#)
    });
    let axes = rows.chain(columns).collect::<Vec<_>>().join("\n");

    let (policy, percent) = (report.policy(), report.allocated_percent);
    let title = format!("{policy} allocates {percent:.2}% of the GPUs at {load}% load");
    let workload = escape(workload);
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 440" font-family="sans-serif" font-size="13" fill="#333">
<title>{title}</title>
<rect width="720" height="440" fill="#fff"/>
<text x="{LEFT}" y="30" font-size="17" font-weight="bold">{title}</text>
<text x="{LEFT}" y="52">{workload}</text>
{axes}
<text x="377" y="428" text-anchor="middle">GPU capacity requested</text>
<text transform="translate(18 230) rotate(-90)" text-anchor="middle">GPU capacity allocated</text>
<g fill="none" stroke="#888" stroke-dasharray="4 4"><polyline points="{ideal}"/><path d="M520 364h28"/></g>
<g fill="none" stroke="#1f63b5" stroke-width="2"><polyline points="{allocated}"/><path d="M520 344h28"/></g>
<text x="556" y="348">{policy}</text>
<text x="556" y="368">With no waste</text>
</svg>
"##
    )
}

/// Escapes `text` for XML, which cannot represent most control characters at all.
fn escape(text: &str) -> String {
    let printable = text.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        "\u{fffd}",
    );
    printable
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}
