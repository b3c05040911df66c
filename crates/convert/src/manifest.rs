//! From text to objects and back, reading YAML as Kubernetes does.

use std::collections::HashSet;
use std::mem;

use serde_json::Value;

use crate::Input;
use crate::object::{Fate, Object, items, text};

/// How many nodes aliases may add for each byte of their document, so that time stays linear.
const ALIASED_NODES_PER_BYTE: usize = 8;

/// The text between two `---` lines.
#[derive(Default)]
struct Document {
    /// The comments and blank lines before `body`.
    comments: String,
    body: String,
    /// The line at which `body` starts.
    line: usize,
}

pub fn read(input: &Input, namespace: &str) -> Result<Vec<Object>, String> {
    let mut objects = Vec::<Object>::new();
    for document in split(&input.text) {
        let origin = format!("{}:{}", input.name, document.line);
        let (values, is_yaml) = parse(&document).map_err(|e| format!("{}: {e}", input.name))?;
        let is_alone = is_yaml && !values.iter().any(|value| contents(value).is_some());
        let (mut comments, mut body) = (document.comments, is_alone.then_some(document.body));
        for value in values.into_iter().flat_map(flatten) {
            if text(&value["apiVersion"]).is_empty() || text(&value["kind"]).is_empty() {
                return Err(format!(
                    "{origin}: this is no Kubernetes object: it needs an apiVersion and a kind"
                ));
            }
            let own = value["metadata"]["namespace"].as_str();
            objects.push(Object {
                origin: origin.clone(),
                namespace: own
                    .filter(|own| !own.is_empty())
                    .unwrap_or(namespace)
                    .into(),
                value,
                fate: Fate::Untouched,
                comments: mem::take(&mut comments),
                text: body.take(),
                needs: Vec::new(),
            });
        }
    }
    Ok(objects)
}

/// Splits `text` into documents line by line, as kubectl does. YAML allows `---` and `...` to start
/// a line only between documents.
fn split(text: &str) -> Vec<Document> {
    let (mut documents, mut current) = (Vec::new(), Document::default());
    let lines = text.lines().flat_map(|line| line.split('\r'));
    for (mut line, number) in lines.zip(1..) {
        // `cat` leaves each file's byte order mark where the file starts.
        line = line.trim_start_matches('\u{feff}');
        let marked = line.strip_prefix("---").or(line.strip_prefix("..."));
        if let Some(rest) = marked.filter(|rest| rest.is_empty() || rest.starts_with([' ', '\t'])) {
            if !current.body.is_empty() {
                documents.push(mem::take(&mut current));
            }
            line = rest.trim_start();
            if line.is_empty() {
                continue;
            }
        }
        if current.body.is_empty() {
            current.line = number;
            let is_blank = line.trim().is_empty();
            if line.starts_with('%') || is_blank && current.comments.is_empty() {
                continue;
            }
            if is_blank || line.trim_start().starts_with('#') {
                current.comments.extend([line, "\n"]);
                continue;
            }
        }
        current.body.extend([line, "\n"]);
    }
    documents.extend((!current.body.is_empty()).then_some(current));
    documents
}

/// Parses a document, and also returns whether it was YAML. One JSON value counts as YAML, but
/// several in a row do not.
fn parse(document: &Document) -> Result<(Vec<Value>, bool), String> {
    let body = &document.body;
    if let Ok(values) = serde_json::Deserializer::from_str(body)
        .into_iter()
        .collect()
    {
        return Ok((values, false));
    }
    let error = match parse_yaml(body, body.len()) {
        Ok(value) => return Ok((vec![value], true)),
        Err(error) => error,
    };
    // Parses it again behind blank lines, so that the error has the file's line numbers.
    let in_place = "\n".repeat(document.line - 1) + body;
    let error = parse_yaml(&in_place, body.len()).err().unwrap_or(error);
    let error = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let mut lines = body.lines().zip(document.line..);
    let hint = lines.find_map(|(line, number)| Some(format!("; line {number} {}", flaw(line)?)));
    Err(error + &hint.unwrap_or_default())
}

/// Names a mistake in `line` that the parser's own message would not reveal.
fn flaw(line: &str) -> Option<&'static str> {
    if is_template(line) {
        return Some("looks like a Helm template: convert the output of `helm template` instead");
    }
    if line.starts_with("```") {
        return Some("is a Markdown fence: keep only what is between the fences");
    }
    (line.contains('\u{a0}')).then_some("has a no-break space: write a plain one")
}

fn is_template(line: &str) -> bool {
    let before = line.split_once("{{").map(|(before, _)| before);
    before.is_some_and(|before| !before.contains(['"', '\'', '#']))
}

fn parse_yaml(text: &str, size: usize) -> Result<Value, serde_saphyr::Error> {
    let mut budget = serde_saphyr::Budget::default();
    // The limit on the input's size already bounds these counts, and a List may hold a whole
    // cluster.
    (budget.max_events, budget.max_nodes) = (usize::MAX, usize::MAX);
    budget.enforce_alias_anchor_ratio = false;
    let mut options = serde_saphyr::Options::default();
    options.budget = Some(budget);
    options.alias_limits.max_total_replayed_events = size * ALIASED_NODES_PER_BYTE;
    options.legacy_octal_numbers = true;
    options.emit_comments = false;
    options.with_snippet = false;
    serde_saphyr::from_str_with_options(text, options)
}

/// The objects in a list.
fn contents(value: &Value) -> Option<&[Value]> {
    let is_list = text(&value["kind"]).ends_with("List") && value.get("items").is_some();
    let array = value.as_array().map(Vec::as_slice);
    array.or(is_list.then(|| items(&value["items"])))
}

fn flatten(value: Value) -> Vec<Value> {
    match contents(&value) {
        Some(contents) => contents.iter().cloned().flat_map(flatten).collect(),
        None if value.is_null() => Vec::new(),
        None => vec![value],
    }
}

pub fn write(objects: Vec<Object>) -> String {
    let mut documents = Vec::new();
    let mut made = HashSet::new();
    for object in objects {
        for needed in object.needs.iter().map(to_yaml) {
            if made.insert(needed.clone()) {
                documents.push(needed);
            }
        }
        let body = match (object.fate, object.text) {
            (Fate::Absorbed, _) => continue,
            (Fate::Untouched | Fate::Dependent, Some(text)) => text,
            _ => to_yaml(&object.value),
        };
        documents.push(object.comments + &body);
    }
    documents.join("---\n")
}

fn to_yaml(value: &Value) -> String {
    let mut options = serde_saphyr::SerializerOptions::default();
    // Folding would break a command or a selector in odd places.
    options.folded_wrap_chars = usize::MAX;
    options.prefer_block_scalars = !has_leading_tab(value);
    serde_saphyr::to_string_with_options(value, options).expect("JSON can be written as YAML")
}

/// Kubernetes' parser refuses a block scalar that starts with a tab.
fn has_leading_tab(value: &Value) -> bool {
    match value {
        Value::String(text) => text.trim_start_matches('\n').starts_with('\t'),
        Value::Array(items) => items.iter().any(has_leading_tab),
        Value::Object(fields) => fields.values().any(has_leading_tab),
        _ => false,
    }
}
