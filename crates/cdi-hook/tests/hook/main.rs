//! The hook, on directories that stand for images. The real loader and `ldconfig` judge the result.
//! The tests need x86-64, root, a C compiler and `make tools`.

#![cfg(test)]

mod cache;
mod compat;
mod hostile;
mod image;
