//! Reads the files, directories and standard input that `-f` names.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use aliquot_convert::Input;
use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

/// The size limit for all inputs together, since all are held in memory.
const MOST_MIB: u64 = 64;

pub fn read(paths: &[PathBuf], is_recursive: bool) -> anyhow::Result<Vec<Input>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        let found =
            list(path, is_recursive).with_context(|| format!("cannot read {}", path.display()))?;
        let hint = if is_recursive {
            ""
        } else {
            "; -R reads its directories too"
        };
        ensure!(
            !found.is_empty(),
            "{} has no .yaml, .yml or .json files{hint}",
            path.display()
        );
        files.extend(found);
    }
    let mut seen = HashSet::new();
    files.retain(|path| seen.insert(path.clone()));

    let mut room = MOST_MIB << 20;
    let read = |path: &PathBuf| {
        let is_stdin = path == Path::new("-");
        let name = if is_stdin {
            "stdin".into()
        } else {
            path.display().to_string()
        };
        let text = match is_stdin {
            true => decode(io::stdin(), &mut room),
            false => File::open(path)
                .map_err(Into::into)
                .and_then(|file| decode(file, &mut room)),
        };
        let text = text.with_context(|| format!("cannot read {name}"))?;
        Ok(Input { name, text })
    };
    files.iter().map(read).collect()
}

/// A directory's manifests, by name. Links to directories are not followed.
fn list(directory: &Path, is_recursive: bool) -> io::Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.path();
        let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
        if entry.file_type()?.is_dir() {
            if is_recursive {
                files.extend(list(&path, true)?);
            }
        } else if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) {
            files.push(path);
        }
    }
    Ok(files)
}

/// Reads UTF-8, or UTF-16 with a byte order mark, and subtracts the size from `room`.
fn decode(source: impl Read, room: &mut u64) -> anyhow::Result<String> {
    let decoder = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .build(source);
    let mut bytes = Vec::new();
    let size = decoder.take(*room + 1).read_to_end(&mut bytes)? as u64;
    ensure!(
        size <= *room,
        "the input is over {MOST_MIB} MiB; convert it in parts"
    );
    *room -= size;
    String::from_utf8(bytes).context("it is not text; save it as UTF-8")
}
