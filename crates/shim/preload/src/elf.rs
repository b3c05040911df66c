//! Finds loaded libraries and their symbols by reading the loader's tables.
//!
//! `dlsym` cannot do this job: it is the function being replaced, it was in a library of its own
//! before glibc 2.34, and it allocates and disturbs `dlerror`. This does none of that.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{self, NonNull};
use core::slice;

/// The address of a function.
pub type Address = NonNull<c_void>;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_SONAME: usize = 14;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const STT_FUNC: u8 = 2;

/// The start of `struct dl_phdr_info`.
#[repr(C)]
struct Object {
    base: usize,
    path: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    size: usize,
    alignment: usize,
}

#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

type Visit<'a> = &'a mut dyn FnMut(&Object) -> bool;

unsafe extern "C" {
    #[expect(improper_ctypes, reason = "C only passes the closure back")]
    safe fn dl_iterate_phdr(
        callback: extern "C" fn(&Object, usize, &mut Visit) -> c_int,
        visit: &mut Visit,
    ) -> c_int;
}

/// A loaded library. Its tables last until it is unloaded, so use it at once unless it is pinned.
#[derive(Clone, Copy)]
pub struct Library {
    base: usize,
    path: *const c_char,
    /// Pairs of a tag and a value, up to a tag of zero.
    dynamic: *const [usize; 2],
}

impl Library {
    /// The first library that has this SONAME.
    pub fn named(soname: &CStr) -> Option<Self> {
        Self::find(|library, _| library.is(soname))
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::find(|library, segments| {
            let offset = address.wrapping_sub(library.base);
            let mut loaded = segments.iter().filter(|segment| segment.kind == PT_LOAD);
            loaded.any(|segment| offset.wrapping_sub(segment.address) < segment.size)
        })
    }

    /// This library.
    pub fn own() -> Option<Self> {
        Self::containing((Self::own as *const ()).addr())
    }

    fn find(is_wanted: impl Fn(Self, &[Segment]) -> bool) -> Option<Self> {
        extern "C" fn callback(object: &Object, _: usize, visit: &mut Visit) -> c_int {
            visit(object).into()
        }
        let mut found = None;
        let mut visit = |object: &Object| {
            // SAFETY: the loader describes an array that lasts as long as the object.
            let segments =
                unsafe { slice::from_raw_parts(object.segments, object.segment_count.into()) };
            let dynamic = segments.iter().find(|segment| segment.kind == PT_DYNAMIC);
            let library = dynamic.map(|dynamic| Self {
                base: object.base,
                path: object.path,
                dynamic: ptr::with_exposed_provenance(object.base.wrapping_add(dynamic.address)),
            });
            found = library.filter(|library| is_wanted(*library, segments));
            found.is_some()
        };
        dl_iterate_phdr(callback, &mut (&mut visit as Visit));
        found
    }

    /// As a C string.
    pub fn path(self) -> *const c_char {
        self.path
    }

    pub fn is(self, soname: &CStr) -> bool {
        self.entry(DT_SONAME)
            .is_some_and(|offset| self.string_is(offset, soname))
    }

    /// A function that the library itself defines, of whichever version.
    pub fn function(self, name: &CStr) -> Option<Address> {
        let symbols = self.table::<Symbol>(DT_SYMTAB)?;
        let defined = |index: u32| {
            // SAFETY: the hash tables hold indexes into the symbol table.
            let symbol = unsafe { &*symbols.add(index as usize) };
            let is_it = symbol.section != 0
                && symbol.info & 0xf == STT_FUNC
                && self.string_is(symbol.name as usize, name);
            let address = ptr::with_exposed_provenance_mut(self.base.wrapping_add(symbol.value));
            NonNull::new(address).filter(|_| is_it)
        };
        let words = |table: *const u32| {
            // SAFETY: each search follows its table's own counts and links, as the loader does.
            move |index: u32| unsafe { *table.add(index as usize) }
        };
        match self.table(DT_GNU_HASH) {
            Some(table) => search_gnu_hash(words(table), name, defined),
            None => search_sysv_hash(words(self.table(DT_HASH)?), name, defined),
        }
    }

    fn entry(self, wanted: usize) -> Option<usize> {
        // SAFETY: reading stops at the entry that ends the section.
        let entries = (0..).map(|index| unsafe { *self.dynamic.add(index) });
        let mut entries = entries.take_while(|[tag, _]| *tag != 0);
        entries.find_map(|[tag, value]| (tag == wanted).then_some(value))
    }

    fn table<T>(self, tag: usize) -> Option<*const T> {
        let value = self.entry(tag)?;
        // The loader relocates these entries, except in a read-only section such as the vDSO's.
        let base = if value < self.base { self.base } else { 0 };
        Some(ptr::with_exposed_provenance(base + value))
    }

    fn string_is(self, offset: usize, text: &CStr) -> bool {
        // SAFETY: offsets come from the library's own tables, and lead to C strings in this one.
        let string = |strings: *const c_char| unsafe { CStr::from_ptr(strings.add(offset)) };
        self.table(DT_STRTAB).map(string) == Some(text)
    }
}

fn search_gnu_hash(
    word: impl Fn(u32) -> u32,
    name: &CStr,
    defined: impl Fn(u32) -> Option<Address>,
) -> Option<Address> {
    let step = |hash: u32, byte: &u8| hash.wrapping_mul(33).wrapping_add((*byte).into());
    let hash = name.to_bytes().iter().fold(5381, step);
    let (bucket_count, first_symbol, filter_size) = (word(0), word(1), word(2));
    let buckets = 4 + 2 * filter_size;
    let mut index = word(buckets + hash.checked_rem(bucket_count)?);
    loop {
        // An empty bucket holds zero, and the low bit ends a chain.
        let link = word(buckets + bucket_count + index.checked_sub(first_symbol)?);
        let found = defined(index);
        if found.is_some() || link & 1 == 1 {
            return found;
        }
        index += 1;
    }
}

/// NVML has only this kind of table.
fn search_sysv_hash(
    word: impl Fn(u32) -> u32,
    name: &CStr,
    defined: impl Fn(u32) -> Option<Address>,
) -> Option<Address> {
    let step = |hash: u32, byte: &u8| {
        let hash = (hash << 4).wrapping_add((*byte).into());
        (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
    };
    let hash = name.to_bytes().iter().fold(0, step);
    let bucket_count = word(0);
    let first = word(2 + hash.checked_rem(bucket_count)?);
    let chain = core::iter::successors(Some(first), |index| Some(word(2 + bucket_count + index)));
    chain.take_while(|index| *index != 0).find_map(defined)
}
