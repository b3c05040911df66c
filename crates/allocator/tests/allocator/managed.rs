//! Managed memory, at the default ratio of 2.

use aliquot_allocator::{Conflict, Placement, Subrequest};
use aliquot_api::Bytes;
use serde_json::json;

use crate::cluster::*;

fn managed(memory: &str) -> Subrequest {
    one_gpu(json!({"memory": memory, "managedMemory": true}))
}

/// The real memory that was booked, and all that may be allocated.
fn sizes(placement: &Placement) -> (Bytes, Bytes) {
    let booking = placement.claims[0][0].gpus.values().next().expect("a GPU");
    (booking.memory, booking.managed.expect("managed").memory)
}

#[test]
fn a_gpu_is_booked_up_to_the_ratio_and_no_further() {
    for (memory, fit) in [
        ("60Gi", 2),
        ("40Gi", 4),
        ("50%", 4),
        ("160Gi", 1),
        ("163841Mi", 0),
    ] {
        let cluster = &mut cluster([node(&[80])]);
        let placed = (0..9).take_while(|_| run(cluster, &[managed(memory)]).is_ok());
        assert_eq!(placed.count(), fit, "{memory}");
    }
}

#[test]
fn a_claim_books_its_part_of_real_memory_and_at_least_room_for_a_context() {
    let whole = one_gpu(json!({"managedMemory": true}));
    for (subrequest, real, all) in [
        (managed("60Gi"), 30_720, 61_440),
        (managed("4097Mi"), 2049, 4097),
        (managed("1536Mi"), 1024, 1536),
        (managed("512Mi"), 512, 512),
        (whole, 81_920, 163_840),
    ] {
        let placement = run(&mut cluster([node(&[80])]), &[subrequest]).unwrap();
        assert_eq!(sizes(&placement), (Bytes::mib(real), Bytes::mib(all)));
    }
}

#[test]
fn it_never_shares_a_gpu_with_a_claim_that_was_promised_real_memory() {
    let (real, paged) = (one_gpu(json!({"memory": "1Gi"})), managed("1Gi"));
    for (first, second) in [(&real, &paged), (&paged, &real)] {
        let place = |cluster: &mut _, subrequest: &Subrequest| {
            run(cluster, std::slice::from_ref(subrequest))
        };
        let used = &mut cluster([node(&[80])]);
        let node = place(used, first).unwrap().node;
        let reason = place(used, second).unwrap_err().to_string();
        assert!(reason.contains("managedMemory"), "{reason}");

        // The plugin checks again.
        let elsewhere = place(&mut cluster([crate::cluster::node(&[80])]), second).unwrap();
        let booked = used.gpus(node).clone().book(&elsewhere.claims[0]);
        assert!(matches!(booked, Err(Conflict::Mode(_))));
    }
}
