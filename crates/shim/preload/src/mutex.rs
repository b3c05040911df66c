//! A lock between one process's threads. pthread's is not used, since before glibc 2.34 it is in
//! another library.

use core::cell::UnsafeCell;
use core::ops::{Deref, DerefMut};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::sys::{self, SECOND};

const FREE: u32 = 0;
const HELD: u32 = 1;
const AWAITED: u32 = 2;

#[derive(Default)]
pub struct Mutex<T> {
    state: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the one `Guard` reaches the value.
unsafe impl<T: Send> Sync for Mutex<T> {}

impl<T> Mutex<T> {
    pub const fn new(value: T) -> Self {
        Self {
            state: AtomicU32::new(FREE),
            value: UnsafeCell::new(value),
        }
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        let taken = self.state.compare_exchange(FREE, HELD, Acquire, Relaxed);
        taken.ok().map(|_| Guard(self))
    }

    pub fn lock(&self) -> Guard<'_, T> {
        if (self.state.compare_exchange(FREE, HELD, Acquire, Relaxed)).is_err() {
            while self.state.swap(AWAITED, Acquire) != FREE {
                sys::wait(&self.state, AWAITED, SECOND);
            }
        }
        Guard(self)
    }
}

pub struct Guard<'a, T>(&'a Mutex<T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        if self.0.state.swap(FREE, Release) == AWAITED {
            sys::wake(&self.0.state, 1);
        }
    }
}
