//! Shares that may borrow, and processes that allocate when they are told to.

use std::time::{Duration, Instant};

use aliquot_shim::Limits;
use nvidia_sim_protocol::Model;

use crate::container::{Container, Running};
use crate::gpu::{Gpu, MIB, memory};

pub const OUT_OF_MEMORY: u64 = 2;
/// What the guarantee allows.
pub const LONGEST_WAIT: Duration = Duration::from_secs(5);

pub fn bookable_mib() -> u64 {
    Model::H100.spec().usable_mib()
}

/// An H100 whose driver takes its time to free a dead process's memory.
pub fn h100() -> Gpu {
    let gpu = Gpu::simulated("H100:1");
    gpu.sim("fault 0 slow-free");
    gpu
}

pub fn fixed(mib: u64) -> Limits {
    Limits {
        bookable: Some(bookable_mib() * MIB),
        ..memory(mib)
    }
}

pub fn elastic(mib: u64, most_mib: u64) -> Limits {
    Limits {
        max_memory: Some(most_mib * MIB),
        ..fixed(mib)
    }
}

/// The `orders` program.
pub struct Process(pub Running);

impl Process {
    /// With the result of making its context, or `None` if it was ended first.
    pub fn try_start(container: &Container, line: &str) -> (Self, Option<u64>) {
        let mut process = Self(Running::start_quietly(&mut container.command(line)));
        let result = process.answer();
        (process, result)
    }

    /// A process that has carried out one order.
    #[track_caller]
    pub fn with(container: &Container, order: &str, mib: u64) -> Self {
        let (mut process, result) = Self::try_start(container, "orders");
        assert_eq!(result, Some(0), "making a context");
        process.must(order, mib);
        process
    }

    fn answer(&mut self) -> Option<u64> {
        self.0.next_line().map(|line| line.parse().unwrap())
    }

    /// The answer, or `None` if the process has ended.
    pub fn order(&mut self, order: &str, mib: u64) -> Option<u64> {
        self.0.send(&format!("{order} {mib}"));
        self.answer()
    }

    #[track_caller]
    pub fn must(&mut self, order: &str, mib: u64) {
        let began = Instant::now();
        assert_eq!(self.order(order, mib), Some(0), "{order} {mib}");
        let waited = began.elapsed();
        assert!(waited < LONGEST_WAIT, "{order} {mib} took {waited:?}");
    }

    #[track_caller]
    pub fn free_mib(&mut self) -> u64 {
        self.order("free", 0).expect("the process is alive")
    }
}
