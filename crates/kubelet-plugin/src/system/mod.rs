//! The operating system: threads, files, mounts and processes.

pub mod calls;
pub mod files;
pub mod process;
pub mod selinux;
pub mod tmpfs;
