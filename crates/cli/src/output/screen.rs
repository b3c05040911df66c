//! Text for people, laid out for the terminal's width.

use std::borrow::Cow;

use anstyle::{AnsiColor, Style};

/// Prose is wrapped here when there is no terminal to ask.
const USUAL_WIDTH: u16 = 80;

/// What a piece of text means, which decides its colour.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Tone {
    #[default]
    Plain,
    Strong,
    Faint,
    Good,
    Warning,
    Bad,
}

impl Tone {
    /// `text`, made safe, in this tone.
    pub fn paint(self, text: &str) -> String {
        let style = match self {
            Self::Plain => Style::new(),
            Self::Strong => Style::new().bold(),
            Self::Faint => Style::new().dimmed(),
            Self::Good => AnsiColor::Green.on_default(),
            Self::Warning => AnsiColor::Yellow.on_default(),
            Self::Bad => AnsiColor::Red.on_default(),
        };
        format!("{style}{}{style:#}", safe(text))
    }
}

/// Spells out the characters that would move the cursor, start a sequence or reorder the line.
pub fn safe(text: &str) -> Cow<'_, str> {
    let steers =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(steers) {
        return text.into();
    }
    let spelled = text.chars().map(|c| match steers(c) {
        true => c.escape_default().to_string(),
        false => c.to_string(),
    });
    spelled.collect()
}

/// One command's text. Whatever is put on it is made [`safe`].
pub struct Screen {
    text: String,
    /// `None` in a pipe, where a table's rows are never wrapped.
    pub(super) width: Option<u16>,
    /// Whether `-o wide` was given.
    pub wide: bool,
}

impl Screen {
    pub(super) fn of_terminal(wide: bool) -> Self {
        Self {
            text: String::new(),
            width: comfy_table::Table::new().width().filter(|width| *width > 0),
            wide,
        }
    }

    /// What `draw` shows on a terminal of 80 columns, without the colours.
    #[cfg(test)]
    pub fn snapshot(wide: bool, draw: impl FnOnce(&mut Self)) -> String {
        let mut screen = Self {
            text: String::new(),
            width: Some(USUAL_WIDTH),
            wide,
        };
        draw(&mut screen);
        anstream::adapter::strip_str(screen.text()).to_string()
    }

    pub(super) fn text(&self) -> &str {
        self.text.trim_end()
    }

    pub(super) fn push(&mut self, line: &str) {
        self.text.push_str(line.trim_end());
        self.text.push('\n');
    }

    /// An empty line, unless it would be the first or follow another.
    pub fn gap(&mut self) {
        if !self.text.is_empty() && !self.text.ends_with("\n\n") {
            self.text.push('\n');
        }
    }

    /// A gap, and a line that stands out.
    pub fn heading(&mut self, title: &str) {
        self.gap();
        self.push(&Tone::Strong.paint(title));
    }

    /// One line, however long, such as a command to copy.
    pub fn verbatim(&mut self, line: &str) {
        self.push(&safe(line));
    }

    /// Wrapped prose.
    pub fn say(&mut self, text: &str) {
        self.item(Tone::Plain, "", text);
    }

    /// Wrapped prose, indented to follow `label`. The label must include its own trailing spaces.
    pub fn item(&mut self, tone: Tone, label: &str, text: &str) {
        let (label, indent) = (tone.paint(label), " ".repeat(label.chars().count()));
        let options = textwrap::Options::new(self.width.unwrap_or(USUAL_WIDTH).into())
            .initial_indent(&label)
            .subsequent_indent(&indent)
            // Words are never split, so that names and commands can be copied.
            .word_splitter(textwrap::WordSplitter::NoHyphenation)
            .break_words(false);
        self.push(&textwrap::fill(&safe(text), options));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_steer_the_terminal() {
        let shown = safe("é\x1b[2J\r\n\u{9b}\u{202e}");
        assert_eq!(shown, r"é\u{1b}[2J\r\n\u{9b}\u{202e}");
    }
}
