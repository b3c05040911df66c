//! Prints figures beside their limits.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Limit {
    Under(f64),
    AtMost(f64),
    AtLeast(f64),
}

impl Limit {
    fn is_met_by(self, value: f64) -> bool {
        match self {
            Self::Under(limit) => value < limit,
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Under(limit) => write!(f, "under {limit}"),
            Self::AtMost(limit) => write!(f, "at most {limit}"),
            Self::AtLeast(limit) => write!(f, "at least {limit}"),
        }
    }
}

/// One result. Its name says its unit.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    name: String,
    value: f64,
    limit: Option<Limit>,
}

impl Figure {
    pub fn new(name: impl Into<String>, value: f64, limit: impl Into<Option<Limit>>) -> Self {
        Self {
            name: name.into(),
            value,
            limit: limit.into(),
        }
    }
}

pub struct Table {
    title: String,
    table: comfy_table::Table,
    has_met_limits: bool,
}

impl Table {
    pub fn new(title: impl Into<String>, header: &[&str]) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        table.set_header(header);
        Self {
            title: title.into(),
            table,
            has_met_limits: true,
        }
    }

    /// The cell for `value`, with its limit and whether that is met.
    pub fn judge(&mut self, value: f64, limit: impl Into<Option<Limit>>) -> String {
        let Some(limit) = limit.into() else {
            return number(value);
        };
        let is_met = limit.is_met_by(value);
        self.has_met_limits &= is_met;
        let verdict = if is_met { "met" } else { "MISSED" };
        format!("{} ({limit}: {verdict})", number(value))
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.table.add_row(Vec::from_iter(cells));
    }

    /// Returns whether every limit is met.
    #[must_use]
    pub fn print(self) -> bool {
        println!("{}\n{}\n", self.title, self.table.trim_fmt());
        self.has_met_limits
    }
}

/// Prints the same figures at a usual size and at ten times that. Returns whether all met their limits.
#[must_use]
pub fn growth(title: &str, [usual, tenfold]: [(String, Vec<Figure>); 2]) -> bool {
    let mut table = Table::new(title, &["", &usual.0, &tenfold.0, "Growth"]);
    for (small, large) in usual.1.into_iter().zip(tenfold.1) {
        let cells = [&small, &large].map(|figure| table.judge(figure.value, figure.limit));
        let growth = (small.value > 0.0).then(|| format!("{:.1}x", large.value / small.value));
        table.row([small.name].into_iter().chain(cells).chain(growth));
    }
    table.print()
}

pub fn number(value: f64) -> String {
    let decimals = match value {
        _ if value >= 100.0 || value.fract() == 0.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_miss_fails_the_table() {
        let mut table = Table::new("", &[]);
        assert_eq!(table.judge(2.0, Limit::AtLeast(2.0)), "2 (at least 2: met)");
        assert!(table.has_met_limits);
        assert_eq!(table.judge(1.0, Limit::Under(1.0)), "1 (under 1: MISSED)");
        table.judge(0.0, Limit::AtMost(0.0));
        assert!(!table.print());
    }
}
