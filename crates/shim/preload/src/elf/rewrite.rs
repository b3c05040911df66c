//! Changes which functions a loaded library's symbols resolve to. Only data is written, never code,
//! which SELinux would forbid.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Release;
use core::{ptr, slice};

use super::{DT_GNU_HASH, DT_HASH, DT_SYMTAB, Library, PF_W, PT_LOAD, Symbol, words};
use crate::sys;

const PT_GNU_RELRO: u32 = 0x6474_e552;
const DT_PLTRELSZ: usize = 2;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;

/// The relocations that store a symbol's address: in data, in the GOT, and for the PLT.
const ADDRESS_RELOCATIONS: [u32; 3] = match cfg!(target_arch = "x86_64") {
    true => [1, 6, 7],
    false => [257, 1025, 1026],
};

#[repr(C)]
struct Relocation {
    offset: usize,
    kind: u32,
    symbol: u32,
    addend: isize,
}

impl Library {
    pub fn is_redirected(self) -> bool {
        self.table(DT_SYMTAB) != self.own_symbols()
    }

    /// From now on, whoever looks up a function here that `other` defines too gets `other`'s. The
    /// loader is given a copy of the symbol table, and [`function`](Self::function) keeps to the
    /// original.
    pub fn redirect(self, other: Self) -> Option<()> {
        let (original, count) = (self.own_symbols()?, self.symbol_count()?);
        let copy = sys::map_zeros(count * size_of::<Symbol>())?.cast::<Symbol>();
        // SAFETY: both have room for that many symbols, and nothing else knows of the copy yet.
        let symbols = unsafe {
            ptr::copy_nonoverlapping(original, copy.as_ptr(), count);
            slice::from_raw_parts_mut(copy.as_ptr(), count)
        };
        symbols.first_mut()?.size = original.expose_provenance();
        for symbol in symbols.iter_mut().filter(|symbol| symbol.section != 0) {
            if let Some(function) = other.function(self.string(symbol.name as usize)?) {
                symbol.value = function.addr().get().wrapping_sub(self.base);
            }
        }
        let value = (copy.expose_provenance().get()).wrapping_sub(self.dynamic_base);
        self.store(self.place(DT_SYMTAB)?.expose_provenance(), value)
    }

    /// Where the loader has bound this library to a function of `from` that `to` defines too, binds
    /// it to that one instead.
    pub fn rebind(self, from: Self, to: Self) -> Option<()> {
        let tables = [(DT_RELA, DT_RELASZ), (DT_JMPREL, DT_PLTRELSZ)];
        let relocations = tables.into_iter().filter_map(|(start, size)| {
            let count = self.entry(size)? / size_of::<Relocation>();
            let start = self.table::<Relocation>(start).filter(|_| count > 0)?;
            // SAFETY: the dynamic section says where the table is, and how long.
            Some(unsafe { slice::from_raw_parts(start, count) })
        });
        for relocation in relocations.flatten() {
            if !ADDRESS_RELOCATIONS.contains(&relocation.kind) {
                continue;
            }
            let place = self.base.wrapping_add(relocation.offset);
            // SAFETY: the loader has written an address there.
            let bound = unsafe { ptr::with_exposed_provenance::<usize>(place).read_unaligned() };
            if !from.contains(bound) {
                continue;
            }
            // SAFETY: a relocation holds an index into the symbol table.
            let symbol = unsafe { *self.own_symbols()?.add(relocation.symbol as usize) };
            if let Some(function) = to.function(self.string(symbol.name as usize)?) {
                self.store(place, function.addr().get())?;
            }
        }
        Some(())
    }

    /// The number of symbols, which only the hash tables reveal.
    fn symbol_count(self) -> Option<usize> {
        if let Some(table) = self.table(DT_HASH) {
            return Some(words(table)(1) as usize);
        }
        let word = words(self.table(DT_GNU_HASH)?);
        let (bucket_count, first_symbol, buckets) = (word(0), word(1), 4 + 2 * word(2));
        let last_chain = (buckets..buckets + bucket_count).map(&word).max()?;
        let mut links = last_chain.checked_sub(first_symbol)?..;
        let last = links.find(|link| word(buckets + bucket_count + link) & 1 == 1)?;
        Some((first_symbol + last + 1) as usize)
    }

    /// Writes a word of the library's data, even if the loader has made it read-only since.
    fn store(self, address: usize, value: usize) -> Option<()> {
        let is_data = self.segment(PT_LOAD, address)?.flags & PF_W != 0;
        if !is_data || !address.is_multiple_of(align_of::<usize>()) {
            return None;
        }
        let page_of = |address: usize| address & !(sys::getpagesize() as usize - 1);
        let page = page_of(address);
        // The loader rounds both ends of the protected segment down to a page.
        let is_protected = self.segments().iter().any(|segment| {
            let start = self.base.wrapping_add(segment.address);
            segment.kind == PT_GNU_RELRO
                && (page_of(start)..page_of(start + segment.size)).contains(&page)
        });
        // SAFETY: the page holds data, and ends up as it was. The word is aligned, so another
        // thread reads either the old address or the new one.
        unsafe {
            if is_protected {
                sys::protect(page, true)?;
            }
            AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(address)).store(value, Release);
            if is_protected {
                sys::protect(page, false)?;
            }
        }
        Some(())
    }
}
