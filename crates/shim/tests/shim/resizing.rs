//! New limits under running processes.

use std::fs;
use std::os::unix::fs::FileExt;

use aliquot_shim::{Limits, ResizeError};

use crate::gpu::{CONTEXT_MIB, Gpu, MIB};
use crate::orders::{OUT_OF_MEMORY, Process, elastic, fixed, h100};

fn resize(gpu: &Gpu, limits: Limits) -> Result<(), ResizeError> {
    gpu.shim.resize_share("claim-0", 0, &gpu.uuid, limits)
}

#[test]
fn a_running_process_obeys_new_limits_at_once() {
    let gpu = h100();
    let container = gpu.share(fixed(20_480));
    let mut process = Process::with(&container, "linear", 512 - CONTEXT_MIB);
    // The first of these has a shorter text than the file.
    for mib in [768, 40_960, 40_960] {
        resize(&gpu, fixed(mib)).unwrap();
        assert_eq!(process.order("linear", mib - 510), Some(OUT_OF_MEMORY));
        process.must("linear", mib - 512);
        process.must("drop", 0);
        assert_eq!(container.hold(0).1, [mib, mib - 768]);
    }
    resize(&gpu, elastic(1024, 8192)).unwrap();
    process.must("linear", 4096);
}

#[test]
fn a_share_shrinks_only_to_what_it_does_not_use() {
    let gpu = h100();
    let mut process = Process::with(&gpu.share(elastic(4096, 20_480)), "linear", 8192);
    for smaller in [elastic(2048, 20_480), elastic(4096, 8192), fixed(8192)] {
        let Err(ResizeError::InUse { bytes }) = resize(&gpu, smaller) else {
            panic!("it shrank to {smaller:?}");
        };
        assert_eq!(bytes / MIB, 8192 + CONTEXT_MIB);
    }
    assert_eq!(process.free_mib(), 20_480 - 8192 - CONTEXT_MIB);
    resize(&gpu, elastic(6144, 20_480)).unwrap();
    drop(process);
    resize(&gpu, fixed(1)).unwrap();
}

#[test]
fn an_allocation_waits_for_a_resize_that_has_begun_and_outlives_a_plugin_that_died_in_one() {
    const REVISION_AT: u64 = 48;
    let gpu = h100();
    let container = gpu.share(fixed(8192));
    let mut process = Process::with(&container, "linear", 2);
    let ledger = fs::File::options()
        .write(true)
        .open(container.file("ledger"));
    (ledger.unwrap().write_all_at(&[1], REVISION_AT)).unwrap();
    let text = fs::read_to_string(container.file("limits")).unwrap();
    let smaller = text.replace(&(8192 * MIB).to_string(), &(2048 * MIB).to_string());

    process.0.send("linear 4096");
    std::thread::sleep(std::time::Duration::from_millis(200));
    fs::write(container.file("limits"), smaller).unwrap();
    assert_eq!(process.0.line(), OUT_OF_MEMORY.to_string());
    process.must("linear", 1024);
    resize(&gpu, fixed(8192)).unwrap();
    process.must("linear", 4096);
}

#[test]
fn a_share_that_an_earlier_release_prepared_keeps_its_limits() {
    let gpu = h100();
    let limits = gpu.share(fixed(1024)).file("limits");
    let text = fs::read_to_string(&limits)
        .unwrap()
        .replace("elastic=1\n", "");
    fs::write(&limits, &text).unwrap();
    assert!(matches!(
        resize(&gpu, fixed(2048)),
        Err(ResizeError::OldShim)
    ));
    assert_eq!(fs::read_to_string(&limits).unwrap(), text);
    resize(&gpu, fixed(1024)).unwrap();
}
