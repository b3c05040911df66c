//! Everything that reaches the user: formats, colour and standard output.
//!
//! Text is always built with its colours, which are stripped unless the output is a terminal that
//! shows them. Text from the cluster goes through [`safe`], so that it cannot control the terminal.

mod figures;
mod screen;
mod table;

use std::io::{self, ErrorKind, IsTerminal, Write};

use anstream::AutoStream;
use anyhow::Context;
use serde::Serialize;

pub use self::figures::{age, amounts, count, gauge, or_dash, percent, percent_of, size, some_of};
pub use self::screen::{Screen, Tone, safe};
pub use self::table::Cell;

/// Moves the cursor home, and erases from there on.
const CLEAR: &str = "\x1b[H\x1b[J";

/// The flag `-o`.
#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// The format of the result
    #[arg(short = 'o', long = "output", value_name = "FORMAT", value_enum, ignore_case = true, default_value_t = Format::Text)]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Text,
    Wide,
    Json,
    Yaml,
}

impl Output {
    /// Prints `value` as JSON or YAML, or else as `draw` puts it on the screen.
    pub fn show<T: Serialize>(
        self,
        value: &T,
        draw: impl Fn(&T, &mut Screen),
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Json => print(&serde_json::to_string_pretty(value)?),
            Format::Yaml => print(serde_saphyr::to_string(value)?.trim_end()),
            Format::Text | Format::Wide => {
                let mut screen = Screen::of_terminal(self.format == Format::Wide);
                draw(value, &mut screen);
                write(AutoStream::auto(io::stdout().lock()), screen.text())
            }
        }
    }

    /// Shows one of a series: in place of the last on a terminal, and otherwise after it.
    pub fn show_again<T: Serialize>(
        self,
        value: &T,
        draw: impl Fn(&T, &mut Screen),
    ) -> anyhow::Result<()> {
        match self.format {
            Format::Json => {}
            Format::Yaml => print("---")?,
            Format::Text | Format::Wide if io::stdout().is_terminal() => print(CLEAR)?,
            Format::Text | Format::Wide => print("")?,
        }
        self.show(value, draw)
    }
}

/// The reader has closed the pipe, as `head` does. That ends the command, but is not a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

/// Prints `text` as it is, and a line break.
pub fn print(text: &str) -> anyhow::Result<()> {
    write(io::stdout().lock(), text)
}

/// Writes a line such as `warning: ...` to standard error.
pub fn complain(label: &str, message: &str) {
    // There is nowhere left to report a failure.
    let _ = writeln!(io::stderr(), "{label}: {}", safe(message));
}

fn write(mut to: impl Write, text: &str) -> anyhow::Result<()> {
    match writeln!(to, "{text}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write the result"),
    }
}
