//! Reads a CSV file by its columns' names, as people and spreadsheets write it.

use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

/// The size limit of a file, which is enough for a million rows of the public trace.
const MAX_MIB: u64 = 128;

/// How many rows may stand above the header, as a title or notes.
const MAX_PREAMBLE: usize = 20;

const DELIMITERS: [u8; 3] = *b",;\t";

pub struct Row<'a> {
    header: &'a [String],
    cells: &'a StringRecord,
}

/// Parses each row below the first that names all of `columns`. Empty rows are skipped.
pub fn read<T>(
    path: &Path,
    columns: &[&str],
    mut parse: impl FnMut(&Row<'_>) -> anyhow::Result<T>,
) -> anyhow::Result<Vec<T>> {
    let text = read_text(path).with_context(|| format!("cannot read {path:?}"))?;
    let at = |record: &StringRecord| format!("{path:?}, line {}", line_of(record, &text));

    let missing = |record: &StringRecord| {
        let names = names(record);
        let missing = columns
            .iter()
            .filter(|column| !names.iter().any(|name| name == *column));
        missing.copied().collect::<Vec<_>>()
    };
    let candidates = DELIMITERS.into_iter().flat_map(|delimiter| {
        let top = records(&text, delimiter).take(MAX_PREAMBLE + 1).enumerate();
        top.map(move |(above, record)| (delimiter, above, record))
    });
    let Some((delimiter, above, header)) =
        candidates.min_by_key(|(.., record)| missing(record).len())
    else {
        bail!("{path:?} is empty");
    };
    let missing = missing(&header).join(", ");
    ensure!(
        missing.is_empty(),
        "{}: the header lacks {missing}",
        at(&header)
    );

    let header = names(&header);
    let rows = records(&text, delimiter).skip(above + 1).map(|cells| {
        let row = Row {
            header: &header,
            cells: &cells,
        };
        (row.check_width().and_then(|()| parse(&row))).with_context(|| at(&cells))
    });
    let rows = rows.collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!rows.is_empty(), "{path:?} has no rows below its header");
    Ok(rows)
}

impl Row<'_> {
    /// Empty if the file has no such column.
    pub fn text(&self, column: &str) -> anyhow::Result<&str> {
        let cells = self.header.iter().zip(self.cells);
        let mut cells = cells
            .filter(|(name, _)| *name == column)
            .map(|(_, cell)| cell);
        let first = cells.next().unwrap_or_default();
        ensure!(
            cells.all(|cell| cell == first),
            "the two columns named {column} differ"
        );
        Ok(first)
    }

    /// The cell that names the row. A spreadsheet's row of totals is an error.
    pub fn name(&self, column: &str) -> anyhow::Result<&str> {
        let name = self.text(column)?;
        let is_sum = ["total", "totals", "grand total", "sum"].contains(&&*name.to_lowercase());
        ensure!(
            !is_sum,
            "{name:?} looks like a row of totals; remove or rename it"
        );
        Ok(name)
    }

    pub fn number(&self, column: &str, range: RangeInclusive<u32>) -> anyhow::Result<u32> {
        let text = self.text(column)?;
        // Data frames write whole numbers as `8.0`. `8.000` is refused, as it could mean eight
        // thousand.
        let digits = text.strip_suffix(".0").unwrap_or(text);
        let number = digits.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| {
            let (text, (least, most)) = (text.chars().take(40).collect::<String>(), range.into_inner());
            anyhow!("{column} is {text:?}, but must be a whole number from {least} to {most}, in digits only")
        })
    }

    /// Refuses a row with more cells than the header, since its other cells may have shifted.
    fn check_width(&self) -> anyhow::Result<()> {
        let (cells, columns) = (self.cells.len(), self.header.len());
        let mut beyond = self.cells.iter().skip(columns);
        ensure!(
            beyond.all(str::is_empty),
            "the row has {cells} cells, but the header has {columns}"
        );
        Ok(())
    }
}

fn read_text(path: &Path) -> anyhow::Result<String> {
    let limit = MAX_MIB << 20;
    let text = io::read_to_string(File::open(path)?.take(limit + 1))?;
    ensure!(
        text.len() as u64 <= limit,
        "it is larger than {MAX_MIB} MiB"
    );
    Ok(text)
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = StringRecord> {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All);
    (builder.from_reader(text.as_bytes()).into_records())
        .map(|record| record.expect("text in memory, in rows of any width, always reads"))
        .filter(|record| !record.iter().all(str::is_empty))
}

fn names(header: &StringRecord) -> Vec<String> {
    let names = header
        .iter()
        .map(|name| name.to_lowercase().replace([' ', '-'], "_"));
    names.collect()
}

/// The line on which `record` starts. The CSV reader's own line number is that of any blank lines
/// before it.
fn line_of(record: &StringRecord, text: &str) -> usize {
    let resumed = record
        .position()
        .and_then(|at| usize::try_from(at.byte()).ok());
    let rest = text.get(resumed.unwrap_or(0)..).unwrap_or_default();
    let start = text.len() - rest.trim_start_matches(['\r', '\n']).len();
    text[..start]
        .replace("\r\n", "\n")
        .matches(['\r', '\n'])
        .count()
        + 1
}
