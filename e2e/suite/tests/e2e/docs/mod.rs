//! The manual: its links resolve, its manifests take effect, and the README's tour goes as shown.

mod links;
mod manifests;
mod tour;

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TextMergeStream};

pub use self::manifests::taint_rule;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

struct Page {
    /// From the repository's root.
    path: PathBuf,
    text: String,
}

/// A fenced block of code.
struct Block {
    language: String,
    text: String,
}

impl Page {
    fn read(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        let text = fs::read_to_string(Path::new(ROOT).join(&path)).expect("the page is readable");
        Self { path, text }
    }

    fn all() -> Vec<Self> {
        let dirs = ["", "docs", "docs/contributing"];
        let files = dirs.into_iter().flat_map(|dir| {
            let entries = fs::read_dir(Path::new(ROOT).join(dir)).expect("it is a directory");
            entries.map(move |entry| Path::new(dir).join(entry.expect("it is listed").file_name()))
        });
        let pages = files.filter(|path| path.extension() == Some("md".as_ref()));
        pages.map(Self::read).collect()
    }

    fn events(&self) -> impl Iterator<Item = Event<'_>> {
        TextMergeStream::new(Parser::new_ext(&self.text, Options::ENABLE_TABLES))
    }

    fn blocks(&self) -> Vec<Block> {
        let events = Vec::from_iter(self.events());
        let blocks = events.windows(2).filter_map(|pair| match pair {
            [
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))),
                Event::Text(text),
            ] => Some(Block {
                language: language.to_string(),
                text: text.to_string(),
            }),
            _ => None,
        });
        blocks.collect()
    }
}
