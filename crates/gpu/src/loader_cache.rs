//! glibc's `/etc/ld.so.cache`, in which the loader looks libraries up.
//!
//! The file may come from a tenant's image, so no offset or count in it is trusted.

use std::ffi::CStr;
use std::iter;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_BYTES: usize = 48;
const ENTRY_BYTES: usize = 24;

/// Before glibc 2.32, the table comes after a copy of itself in this older format.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";

const EXTENSION_MAGIC: u32 = 0xeaa4_2174;
const HWCAPS_SECTION: u32 = 1;

/// The flags of an entry for a library that this processor can run.
const NATIVE: u32 = if cfg!(target_arch = "aarch64") {
    0x0a03
} else {
    0x0303
};

#[derive(Debug, Default)]
pub struct LoaderCache {
    /// The entries are in the loader's order, which its binary search depends on.
    entries: Vec<Entry>,
    /// The `glibc-hwcaps` directories, such as `x86-64-v3`, that entries refer to by index.
    hwcaps: Vec<String>,
}

#[derive(Debug)]
struct Entry {
    flags: u32,
    name: String,
    path: String,
    /// The kernel and the processor features that the library needs.
    requirements: [u32; 3],
}

impl LoaderCache {
    /// The largest that a cache, or the text in it, may be. A desktop's cache is under 1 MiB.
    pub const MOST_BYTES: usize = 16 << 20;

    /// `None` if the file is damaged, or in a format that glibc no longer writes.
    pub fn parse(file: &[u8]) -> Option<Self> {
        let start = match file.starts_with(OLD_MAGIC) {
            true => (16 + 12 * offset(file, 12)?).next_multiple_of(8),
            false => 0,
        };
        let table = file.get(start..).filter(|table| table.starts_with(MAGIC))?;
        // The text is counted, because any number of entries could point to one long string.
        let mut budget = Self::MOST_BYTES;
        let mut string = |at| {
            let text = CStr::from_bytes_until_nul(table.get(at..)?).ok()?;
            budget = budget.checked_sub(text.count_bytes() + 1)?;
            Some(text.to_str().ok()?.to_owned())
        };

        let mut cache = Self::default();
        for index in 0..offset(table, MAGIC.len())? {
            let entry = table.get(HEADER_BYTES + index * ENTRY_BYTES..)?;
            cache.entries.push(Entry {
                flags: word(entry, 0)?,
                name: string(offset(entry, 4)?)?,
                path: string(offset(entry, 8)?)?,
                requirements: [word(entry, 12)?, word(entry, 16)?, word(entry, 20)?],
            });
        }
        let hwcaps = hwcaps_section(file, offset(table, 32)?).unwrap_or_default();
        for name in hwcaps.chunks_exact(4) {
            cache.hwcaps.push(string(offset(name, 0)?)?);
        }
        Some(cache)
    }

    /// Where the loader finds `name`.
    pub fn path(&self, name: &str) -> Option<&str> {
        let entry = self.entries.iter().find(|entry| entry.is(name))?;
        Some(&entry.path)
    }

    /// Makes the loader find `name` at `path`, and nowhere else.
    pub fn set(&mut self, name: &str, path: &str) {
        self.entries.retain(|entry| !entry.is(name));
        let comes_first = |entry: &Entry| sort_key(&entry.name).gt(sort_key(name));
        let entry = Entry {
            flags: NATIVE,
            name: name.into(),
            path: path.into(),
            requirements: [0; 3],
        };
        self.entries
            .insert(self.entries.partition_point(comes_first), entry);
    }

    /// The file, in the format that every glibc since 2.2 reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let narrow = |size: usize| u32::try_from(size).expect("a cache is far smaller than 4 GiB");
        let strings_at = HEADER_BYTES + self.entries.len() * ENTRY_BYTES;
        let mut strings = Vec::new();
        let mut intern = |text: &str| {
            let at = narrow(strings_at + strings.len());
            strings.extend(text.bytes().chain([0]));
            at
        };
        let mut entries = Vec::new();
        for entry in &self.entries {
            entries.extend([entry.flags, intern(&entry.name), intern(&entry.path)]);
            entries.extend(entry.requirements);
        }
        let hwcaps: Vec<_> = self.hwcaps.iter().map(|name| intern(name)).collect();
        strings.resize(strings.len().next_multiple_of(4), 0);

        let extension_at = narrow(strings_at + strings.len());
        let (count, size) = (narrow(self.entries.len()), narrow(strings.len()));
        let header = [count, size, 0, extension_at, 0, 0, 0];
        // The extension has one section, which lies right after these six words.
        let (section_at, section_size) = (extension_at + 24, narrow(4 * hwcaps.len()));
        let extension = [
            EXTENSION_MAGIC,
            1,
            HWCAPS_SECTION,
            0,
            section_at,
            section_size,
        ];
        let bytes = |words: &[u32]| words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        [
            MAGIC.to_vec(),
            bytes(&header),
            bytes(&entries),
            strings,
            bytes(&extension),
            bytes(&hwcaps),
        ]
        .concat()
    }
}

impl Entry {
    fn is(&self, name: &str) -> bool {
        self.flags == NATIVE && self.name == name
    }
}

/// Unlike those of strings, an extension's offsets count from the start of the file.
fn hwcaps_section(file: &[u8], extension_at: usize) -> Option<&[u8]> {
    let extension = file.get(extension_at..)?;
    (word(extension, 0)? == EXTENSION_MAGIC).then_some(())?;
    let sections = extension.get(8..)?.chunks_exact(16);
    let section = sections
        .take(offset(extension, 4)?)
        .find(|section| word(section, 0) == Some(HWCAPS_SECTION))?;
    file.get(offset(section, 8)?..)?.get(..offset(section, 12)?)
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?))
}

fn offset(bytes: &[u8], at: usize) -> Option<usize> {
    word(bytes, at)?.try_into().ok()
}

/// The loader compares a run of digits as one number, which is above any other character.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Character(u8),
    Number(u64),
}

fn sort_key(name: &str) -> impl Iterator<Item = Part> {
    let mut bytes = name.bytes().peekable();
    iter::from_fn(move || {
        let first = bytes.next()?;
        if !first.is_ascii_digit() {
            return Some(Part::Character(first));
        }
        let digits = iter::once(first).chain(iter::from_fn(|| bytes.next_if(u8::is_ascii_digit)));
        Some(Part::Number(digits.fold(0, |number: u64, digit| {
            (number.saturating_mul(10)).saturating_add((digit - b'0').into())
        })))
    })
}
