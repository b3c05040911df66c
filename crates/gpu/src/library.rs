//! Reads a shared library's SONAME and notes from its file.

use std::fs::File;

use elf::abi::{DT_SONAME, SHT_DYNAMIC};
use elf::endian::AnyEndian;
use elf::file::Class;
use elf::note::Note;
use elf::{ElfStream, ParseError};

/// A library's file, which is read but never loaded.
pub struct Library(ElfStream<AnyEndian, File>);

impl Library {
    pub fn open(file: File) -> Result<Self, ParseError> {
        ElfStream::open_stream(file).map(Self)
    }

    pub fn is_64_bit(&self) -> bool {
        self.0.ehdr.class == Class::ELF64
    }

    pub fn soname(&mut self) -> Result<Option<String>, ParseError> {
        let sections = self.0.section_headers();
        let dynamic = sections
            .iter()
            .find(|section| section.sh_type == SHT_DYNAMIC);
        let strings = dynamic.and_then(|dynamic| sections.get(dynamic.sh_link as usize));
        let Some(strings) = strings.copied() else {
            return Ok(None);
        };
        let table = self.0.dynamic()?;
        let Some(entry) = table.and_then(|table| table.iter().find(|e| e.d_tag == DT_SONAME))
        else {
            return Ok(None);
        };
        let strings = self.0.section_data_as_strtab(&strings)?;
        Ok(Some(strings.get(entry.d_val().try_into()?)?.to_owned()))
    }

    /// The content of the first note in `section`, if `owner` wrote it.
    pub fn note(&mut self, section: &str, owner: &str) -> Option<Vec<u8>> {
        let section = *self.0.section_header_by_name(section).ok()??;
        match self.0.section_data_as_notes(&section).ok()?.next()? {
            Note::Unknown(note) if note.name_str().ok()? == owner => Some(note.desc.to_vec()),
            _ => None,
        }
    }
}
