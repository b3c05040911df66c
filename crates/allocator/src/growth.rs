//! Whether a share can grow on the GPUs that it has.

use aliquot_api::{Bytes, GpuUuid, Grant, Percent};

use crate::Node;
use crate::gpu_state::Amount;

/// Why a share cannot grow. It names no other claim, since the share's owner reads it.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoGrowth {
    #[error("the node has no GPU {0}")]
    NoSuchGpu(GpuUuid),
    #[error("GPU {gpu} is {why}")]
    Closed { gpu: u32, why: String },
    #[error("GPU {gpu} has {bookable}, of which {}", beside(*.others, .bookable.saturating_sub(*.most), .most))]
    Memory {
        gpu: u32,
        bookable: Bytes,
        most: Bytes,
        others: u32,
    },
    #[error("GPU {gpu} has a compute of 100, of which {}", beside(*.others, Percent::ALL.get() - .most, .most))]
    Compute { gpu: u32, most: u32, others: u32 },
    #[error("a compute of 100 needs GPU {gpu} to itself, but other claims use it")]
    NotAlone { gpu: u32 },
}

fn beside<T: std::fmt::Display>(others: u32, booked: T, most: &T) -> String {
    let who = match others {
        0 => return "no claim can have more".into(),
        1 => "another claim books".into(),
        _ => format!("{others} other claims book"),
    };
    format!("{who} {booked}, so this one can have at most {most}")
}

/// Checks that a grant can go `from` one size `to` another. `others` is its node without it.
///
/// Only what grows is checked, so a share can shrink on a GPU that is closed or has lost memory.
pub fn check_growth(others: &Node, from: &Grant, to: &Grant) -> Result<(), NoGrowth> {
    for ((uuid, from), (_, to)) in from.bookings().zip(to.bookings()) {
        let (from, to) = (Amount::from(from), Amount::from(to));
        let (adds_memory, adds_compute) = (to.memory > from.memory, to.compute > from.compute);
        if !adds_memory && !adds_compute {
            continue;
        }
        let at = others.position(uuid);
        let at = at.ok_or_else(|| NoGrowth::NoSuchGpu(uuid.clone()))?;
        let (gpu, state) = (others.gpus[at].index, &others.states[at]);
        let (free, others) = (state.free, state.requests);
        if let Some(why) = state.kind.closed {
            let why = why.to_string();
            return Err(NoGrowth::Closed { gpu, why });
        }
        if adds_memory && to.memory > free.memory {
            return Err(NoGrowth::Memory {
                gpu,
                bookable: state.kind.bookable,
                most: free.memory,
                others,
            });
        }
        if adds_compute && to.compute > free.compute {
            let most = free.compute;
            return Err(NoGrowth::Compute { gpu, most, others });
        }
        if adds_compute && to.compute == Percent::ALL.get() && others > 0 {
            return Err(NoGrowth::NotAlone { gpu });
        }
    }
    Ok(())
}
