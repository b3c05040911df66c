//! Finds loaded libraries and their symbols by reading the loader's tables.
//!
//! `dlsym` cannot do this job: it is the function being replaced, it was in a library of its own
//! before glibc 2.34, and it allocates and disturbs `dlerror`. This does none of that.

mod rewrite;

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ptr::{self, NonNull};
use core::slice;

/// The address of a function.
pub type Address = NonNull<c_void>;

const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PF_W: u32 = 2;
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

#[derive(Clone, Copy)]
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
    /// What to add to an address in `dynamic`. The loader has usually added it already, but cannot
    /// where the section is read-only, as the vDSO's is.
    dynamic_base: usize,
    segments: *const [Segment],
}

impl Library {
    /// The first library that [`is`](Self::is) that one.
    pub fn named(soname: &CStr) -> Option<Self> {
        Self::find(|library| library.is(soname))
    }

    pub fn containing(address: usize) -> Option<Self> {
        Self::find(|library| library.contains(address))
    }

    /// This library.
    pub fn own() -> Option<Self> {
        Self::containing((Self::own as *const ()).addr())
    }

    /// Goes through this namespace's libraries in the order in which they were loaded, starting with
    /// the program. Meanwhile no other thread does so, or adds or removes one.
    pub fn find(mut is_wanted: impl FnMut(Self) -> bool) -> Option<Self> {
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
                dynamic_base: match dynamic.flags & PF_W {
                    0 => object.base,
                    _ => 0,
                },
                segments,
            });
            found = library.filter(|library| is_wanted(*library));
            found.is_some()
        };
        dl_iterate_phdr(callback, &mut (&mut visit as Visit));
        found
    }

    /// The library's path, as a C string.
    pub fn path(self) -> *const c_char {
        self.path
    }

    pub fn is_own(self) -> bool {
        self.contains((Self::own as *const ()).addr())
    }

    /// Whether it has this SONAME, or the one that a Python wheel gives its copy, such as
    /// `libcuda-0123abcd.so.1`.
    pub fn is(self, soname: &CStr) -> bool {
        let Some(own) = self.entry(DT_SONAME).and_then(|name| self.string(name)) else {
            return false;
        };
        let (own, wanted) = (own.to_bytes(), soname.to_bytes());
        let stem = wanted.split(|byte| *byte == b'.').next();
        match own.strip_prefix(stem.unwrap_or(wanted)) {
            Some([b'-', rest @ ..]) if let Some((hash, [b'.', ..])) = rest.split_at_checked(8) => {
                hash.iter().all(u8::is_ascii_hexdigit)
            }
            _ => own == wanted,
        }
    }

    fn contains(self, address: usize) -> bool {
        self.segment(PT_LOAD, address).is_some()
    }

    fn segments(&self) -> &[Segment] {
        // SAFETY: the loader's array lasts as long as the library.
        unsafe { &*self.segments }
    }

    fn segment(&self, kind: u32, address: usize) -> Option<&Segment> {
        let offset = address.wrapping_sub(self.base);
        self.segments().iter().find(|segment| {
            segment.kind == kind && offset.wrapping_sub(segment.address) < segment.size
        })
    }

    /// A function that the library itself defines, of whichever version.
    pub fn function(self, name: &CStr) -> Option<Address> {
        let symbols = self.own_symbols()?;
        let defined = |index: u32| {
            // SAFETY: the hash tables hold indexes into the symbol table.
            let symbol = unsafe { &*symbols.add(index as usize) };
            let is_it = symbol.section != 0
                && symbol.info & 0xf == STT_FUNC
                && self.string(symbol.name as usize) == Some(name);
            let address = ptr::with_exposed_provenance_mut(self.base.wrapping_add(symbol.value));
            NonNull::new(address).filter(|_| is_it)
        };
        match self.table(DT_GNU_HASH) {
            Some(table) => search_gnu_hash(words(table), name, defined),
            None => search_sysv_hash(words(self.table(DT_HASH)?), name, defined),
        }
    }

    /// The symbol table that the library came with, even if it has been given another since.
    fn own_symbols(self) -> Option<*const Symbol> {
        let current = self.table::<Symbol>(DT_SYMTAB)?;
        // SAFETY: every table starts with a null symbol. In a copy, its size field holds the
        // original's address.
        Some(match unsafe { (*current).size } {
            0 => current,
            original => ptr::with_exposed_provenance(original),
        })
    }

    /// Where the dynamic section keeps the value for a tag.
    fn place(self, wanted: usize) -> Option<*const usize> {
        // SAFETY: reading stops at the entry that ends the section.
        let entries = (0..).map(|index| unsafe { &*self.dynamic.add(index) });
        let mut entries = entries.take_while(|[tag, _]| *tag != 0);
        entries.find_map(|[tag, value]| (*tag == wanted).then_some(&raw const *value))
    }

    fn entry(self, tag: usize) -> Option<usize> {
        // SAFETY: `place` returns a pointer into the dynamic section.
        self.place(tag).map(|value| unsafe { *value })
    }

    fn table<T>(self, tag: usize) -> Option<*const T> {
        let address = self.entry(tag)?.wrapping_add(self.dynamic_base);
        Some(ptr::with_exposed_provenance(address))
    }

    fn string(&self, offset: usize) -> Option<&CStr> {
        // SAFETY: offsets come from the library's own tables, and lead to C strings in this one.
        let string = |strings: *const c_char| unsafe { CStr::from_ptr(strings.add(offset)) };
        self.table(DT_STRTAB).map(string)
    }
}

/// Reads a hash table.
fn words(table: *const u32) -> impl Fn(u32) -> u32 {
    // SAFETY: each reader follows its table's own counts and links, as the loader does.
    move |index| unsafe { *table.add(index as usize) }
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

/// Searches the older kind of hash table, which is the only one that NVML has.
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
