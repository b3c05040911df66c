//! What no ledger and no checkpoint may ever say.

use aliquot_api::{Booking, Bytes, Gpu, Grant, GrantedRequest, Mode};

use crate::Node;

pub fn assert_fits<'a>(record: &str, node: &Node, grants: impl Iterator<Item = &'a Grant>) {
    let requests = Vec::from_iter(grants.flat_map(|g| &g.requests).filter(|r| !r.admin));
    for gpu in node.gpus() {
        let on_gpu = (requests.iter()).filter_map(|r| Some((*r, r.gpus.get(&gpu.uuid)?)));
        let on_gpu: Vec<_> = on_gpu.collect();
        if let Some(excess) = excess(gpu, &on_gpu) {
            let (node, gpu) = (node.name(), &gpu.uuid);
            panic!("the {record} of {node} books {excess} on {gpu}: {on_gpu:#?}");
        }
    }
}

fn excess(gpu: &Gpu, held: &[(&GrantedRequest, &Booking)]) -> Option<&'static str> {
    let mode = held.first()?.0.mode();
    let bookings = || held.iter().map(|(_, booking)| booking);
    let compute = bookings().filter_map(|booking| Some(booking.compute?.get()));
    let instances = Vec::from_iter(bookings().filter_map(|booking| booking.mig.as_ref()));
    let overlaps = |at: usize| instances[..at].iter().any(|i| i.overlaps(instances[at]));

    if held.iter().any(|(request, _)| request.mode() != mode) {
        Some("two modes")
    } else if mode == Mode::Whole {
        (held.len() > 1).then_some("all of it twice")
    } else if (0..instances.len()).any(overlaps) {
        Some("instances that overlap")
    } else if compute.sum::<u32>() > 100 {
        Some("too much compute")
    } else {
        let memory: Bytes = bookings().map(|booking| booking.memory).sum();
        // Instances have memory that an MPS server would otherwise be left.
        (mode != Mode::Mig(()) && memory > gpu.bookable_memory).then_some("too much memory")
    }
}
