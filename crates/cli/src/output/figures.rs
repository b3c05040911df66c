//! Numbers, short enough for a table. JSON and YAML have the exact ones.

use std::fmt::Display;

use aliquot_api::Measure;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The cells in a bar.
const BAR: u64 = 10;

/// Such as `512Mi`, `20Gi` or `19.8Gi`.
pub fn size(bytes: u64) -> String {
    match bytes {
        0 => "0".into(),
        1..GIB => format!("{}Mi", bytes.div_ceil(MIB)),
        _ => format!("{}Gi", gib(bytes)),
    }
}

/// A bar, followed by text such as `19.8/79.1Gi`. The bar is empty only at zero, and full only at
/// 100%.
pub fn gauge(part: u64, whole: u64) -> String {
    let cells = match part {
        0 => 0,
        _ if percent_of(part, whole) >= 100 => BAR,
        _ => ((part * BAR + whole / 2) / whole).clamp(1, BAR - 1),
    };
    let bar: String = (0..BAR)
        .map(|at| if at < cells { '█' } else { '░' })
        .collect();
    format!("{bar} {}/{}Gi", gib(part), gib(whole))
}

/// The percentage, rounded down. From 99.9% it is 100, since shares are rounded down to whole MiB
/// and so may leave a few over.
pub fn percent_of(part: u64, whole: u64) -> u64 {
    let percent = part * 100 / whole.max(1);
    let is_all = part > 0 && part * 1000 >= whole * 999;
    if is_all { percent.max(100) } else { percent }
}

fn gib(bytes: u64) -> String {
    let text = format!("{:.1}", bytes as f64 / GIB as f64);
    text.trim_end_matches(".0").to_owned()
}

pub fn percent(percent: Option<u32>) -> String {
    or_dash(percent.map(|percent| format!("{percent}%")))
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

/// Such as `memory 4Gi, compute 10`.
pub fn amounts(amounts: impl Iterator<Item = (Measure, u64)>) -> String {
    let each = amounts.map(|(measure, amount)| format!("{measure} {}", measure.show(amount)));
    Vec::from_iter(each).join(", ")
}

/// In its largest unit, as kubectl gives ages.
pub fn age(seconds: u64) -> String {
    match seconds {
        ..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// Such as `1 node` or `2 nodes`.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The first few of `names`, and how many follow.
pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(3) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bar_is_empty_or_full_only_when_the_gpu_is() {
        let cells = |mib: u64| gauge(mib * MIB, 80 * GIB).matches('█').count();
        assert_eq!(
            [0, 1, 40_960, 81_000, 81_917, 99_999].map(cells),
            [0, 1, 5, 9, 10, 10]
        );
    }
}
