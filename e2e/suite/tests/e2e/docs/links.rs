//! Links within the repository. These need no cluster.

use std::path::Path;

use pulldown_cmark::{Event, Tag, TagEnd};

use super::{Page, ROOT};

#[test]
fn every_relative_link_and_anchor_resolves() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in Page::all() {
        for event in page.events() {
            if let Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) = event
                && !dest_url.contains("://")
            {
                checked += 1;
                if !resolves(&page, &dest_url) {
                    broken.push(format!("{}: {dest_url}", page.path.display()));
                }
            }
        }
    }
    assert!(checked > 0 && broken.is_empty(), "broken: {broken:#?}");
}

fn resolves(from: &Page, link: &str) -> bool {
    let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
    let target = match file {
        "" => from.path.clone(),
        _ => from.path.with_file_name(file),
    };
    Path::new(ROOT).join(&target).exists()
        && (anchor.is_empty() || anchors(&Page::read(target)).iter().any(|own| own == anchor))
}

/// The names that GitHub gives to the page's headings.
fn anchors(page: &Page) -> Vec<String> {
    let (mut anchors, mut words) = (Vec::new(), String::new());
    for event in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => words.clear(),
            Event::Text(text) | Event::Code(text) => words += &text,
            Event::End(TagEnd::Heading(_)) => {
                words.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                anchors.push(words.to_lowercase().replace(' ', "-"));
            }
            _ => {}
        }
    }
    anchors
}
