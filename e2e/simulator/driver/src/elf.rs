//! Builds a shared library that has a SONAME and nothing else, to stand in for the driver's
//! libraries that only need to be found. The loader, `ldconfig` and ELF parsers all accept it.

const MACHINE: u64 = if cfg!(target_arch = "aarch64") {
    183
} else {
    62
};

const HEADER_SIZE: u64 = 64;
const SEGMENT_SIZE: u64 = 56;
const SECTION_SIZE: u64 = 64;
const SYMBOL_SIZE: u64 = 24;
const DYNAMIC_ENTRY_SIZE: u64 = 16;

const SEGMENTS: u64 = 3;
const SECTIONS: u64 = 4;
const DYNAMIC_SIZE: u64 = 7 * DYNAMIC_ENTRY_SIZE;

// The parts of the file in order. It is mapped whole, so an offset is also an address.
const SEGMENTS_AT: u64 = HEADER_SIZE;
const SECTIONS_AT: u64 = SEGMENTS_AT + SEGMENTS * SEGMENT_SIZE;
const DYNAMIC_AT: u64 = SECTIONS_AT + SECTIONS * SECTION_SIZE;
const SYMBOLS_AT: u64 = DYNAMIC_AT + DYNAMIC_SIZE;
const HASH_AT: u64 = SYMBOLS_AT + SYMBOL_SIZE;
const STRINGS_AT: u64 = HASH_AT + 16;

pub fn empty_library(soname: &str) -> Vec<u8> {
    let strings = format!("\0.dynamic\0.dynsym\0.dynstr\0{soname}\0");
    let (dynamic_name, symbols_name, strings_name, soname_at) = (1, 10, 18, 26);
    let strings_size = strings.len() as u64;
    let strings_section = 3;

    // 64-bit, little-endian, version 1.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let mut record = |widths: &[usize], fields: &[u64]| {
        for (&width, field) in widths.iter().zip(fields) {
            file.extend(&field.to_le_bytes()[..width]);
        }
    };

    // ET_DYN, with no entry point and no flags.
    record(
        &[2, 2, 4, 8, 8, 8, 4],
        &[3, MACHINE, 1, 0, SEGMENTS_AT, SECTIONS_AT, 0],
    );
    record(
        &[2; 6],
        &[
            HEADER_SIZE,
            SEGMENT_SIZE,
            SEGMENTS,
            SECTION_SIZE,
            SECTIONS,
            strings_section,
        ],
    );

    let read_write = 6;
    for (kind, at, size, align) in [
        (1, 0, STRINGS_AT + strings_size, 1 << 16), // PT_LOAD
        (2, DYNAMIC_AT, DYNAMIC_SIZE, 8),           // PT_DYNAMIC
        (0x6474_e551, 0, 0, 16), // PT_GNU_STACK, or the loader would make the stack executable
    ] {
        record(
            &[4, 4, 8, 8, 8, 8, 8, 8],
            &[kind, read_write, at, at, at, size, size, align],
        );
    }

    let (section, allocated) = ([4, 4, 8, 8, 8, 8, 4, 4, 8, 8], 2);
    record(&section, &[0; 10]);
    for (name, kind, at, size, link, info, entry) in [
        (
            dynamic_name,
            6,
            DYNAMIC_AT,
            DYNAMIC_SIZE,
            strings_section,
            0,
            DYNAMIC_ENTRY_SIZE,
        ),
        (
            symbols_name,
            11,
            SYMBOLS_AT,
            SYMBOL_SIZE,
            strings_section,
            1,
            SYMBOL_SIZE,
        ),
        (strings_name, 3, STRINGS_AT, strings_size, 0, 0, 0),
    ] {
        record(
            &section,
            &[name, kind, allocated, at, at, size, link, info, 1, entry],
        );
    }

    for entry in [
        [14, soname_at],    // DT_SONAME
        [4, HASH_AT],       // DT_HASH
        [5, STRINGS_AT],    // DT_STRTAB
        [10, strings_size], // DT_STRSZ
        [6, SYMBOLS_AT],    // DT_SYMTAB
        [11, SYMBOL_SIZE],  // DT_SYMENT
        [0, 0],             // DT_NULL
    ] {
        record(&[8, 8], &entry);
    }

    // The null symbol, and a hash table of one empty bucket.
    record(&[8; 3], &[0; 3]);
    record(&[4; 4], &[1, 1, 0, 0]);
    file.extend(strings.as_bytes());
    file
}
