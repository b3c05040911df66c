//! Tables in kubectl's manner: no rules, and a header in capitals.

use comfy_table::{Attribute, Color, ColumnConstraint, ContentArrangement, Table, Width};

use super::{Screen, Tone, safe};

/// The least width of a wrapped column. A narrower one is harder to read than a long line.
const NARROWEST: u16 = 24;

/// Made from a string, or from a tone and a string.
pub struct Cell(comfy_table::Cell);

impl Cell {
    pub fn new(tone: Tone, text: impl AsRef<str>) -> Self {
        let cell = comfy_table::Cell::new_owned(safe(text.as_ref()).into_owned());
        Self(match tone {
            Tone::Plain => cell,
            Tone::Strong => cell.add_attribute(Attribute::Bold),
            Tone::Faint => cell.add_attribute(Attribute::Dim),
            Tone::Good => cell.fg(Color::DarkGreen),
            Tone::Warning => cell.fg(Color::DarkYellow),
            Tone::Bad => cell.fg(Color::DarkRed),
        })
    }

    /// The pods that use a claim, or else the claim itself.
    pub fn pods(pods: &[String], claim: &str, is_wide: bool) -> Self {
        match pods {
            [] => Self::new(Tone::Faint, format!("(claim {claim})")),
            [first, rest @ ..] if !rest.is_empty() && !is_wide => {
                format!("{first} +{}", rest.len()).into()
            }
            _ => pods.join(",").into(),
        }
    }
}

impl<T: AsRef<str>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::new(Tone::Plain, text)
    }
}

impl Screen {
    /// Prints a gap, the title if there is one, and a [table](Self::table). It prints nothing
    /// without rows.
    pub fn section<Row>(&mut self, title: &str, header: &[&str], rows: impl Iterator<Item = Row>)
    where
        Row: IntoIterator<Item = Cell>,
    {
        let mut rows = rows.peekable();
        if rows.peek().is_some() {
            self.gap();
            if !title.is_empty() {
                self.say(title);
            }
            self.table(header, rows);
        }
    }

    /// A table whose last column wraps at the terminal's edge. A header that starts with `+`
    /// marks a column for `-o wide`.
    pub fn table<Row>(&mut self, header: &[&str], rows: impl IntoIterator<Item = Row>)
    where
        Row: IntoIterator<Item = Cell>,
    {
        let is_shown = |title: &str| self.wide || !title.starts_with('+');
        let titles = header.iter().filter(|title| is_shown(title));
        let titles = titles.map(|title| Cell::new(Tone::Strong, title.trim_start_matches('+')).0);
        let mut table = Table::new();
        table.load_style(comfy_table::presets::NOTHING);
        table.enforce_styling().style_text_only();
        table.set_header(titles.collect::<Vec<_>>());
        for row in rows {
            let cells = row.into_iter().zip(header);
            let cells = cells.filter_map(|(cell, title)| is_shown(title).then_some(cell.0));
            table.add_row(cells.collect::<Vec<_>>());
        }
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
            column.set_constraint(ColumnConstraint::ContentWidth);
        }
        if let Some(last) = table.column_iter_mut().last() {
            last.set_padding((0, 0));
            last.set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(NARROWEST)));
        }
        if let Some(width) = self.width.filter(|_| !self.wide) {
            table.set_content_arrangement(ContentArrangement::Dynamic);
            table.set_width(width);
        }
        table.lines().for_each(|line| self.push(&line));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_column_wraps_and_wide_columns_wait_to_be_asked_for() {
        let draw = |screen: &mut Screen| {
            let row = [&"n".repeat(45), "id", &"word ".repeat(7)];
            screen.table(&["NAME", "+ID", "WHY"], [row.map(Cell::from)]);
        };
        let (narrow, wide) = (Screen::snapshot(false, draw), Screen::snapshot(true, draw));
        let lengths = |text: &str| text.lines().map(str::len).collect::<Vec<_>>();
        assert_eq!(lengths(&narrow), [50, 76, 51], "{narrow}");
        assert_eq!(lengths(&wide), [54, 85], "{wide}");
    }
}
