//! A process that cannot be held to its share does not run, and is told why.

use std::fs;

use aliquot_shim::{Limits, Mps};

use crate::container::Container;
use crate::gpu::{Gpu, memory};
use crate::programs::Glibc;

#[track_caller]
fn assert_refused(container: &Container, reason: &str, code: u32) {
    let error = container.error("memory mps");
    let is_explained = error.starts_with("aliquot: ") && error.contains(reason);
    assert!(
        is_explained && error.ends_with(&format!("returned {code}\n")),
        "{error}"
    );
}

fn mps_client(gpu: &Gpu, user: u64) -> Container {
    let mps = Some(Mps {
        user: Some(user),
        ..Mps::default()
    });
    gpu.share(Limits {
        mps,
        ..memory(1024)
    })
}

#[test]
fn limits_that_cannot_be_read_are_not_taken_for_none() {
    let gpu = Gpu::simulated("T4:1");
    let container = gpu.share(memory(1024));
    let text = fs::read_to_string(container.file("limits")).unwrap();
    for damaged in [
        "",
        &text[..text.len() - 10],
        &text.replace("version=1", "version=2"),
    ] {
        fs::write(container.file("limits"), damaged).unwrap();
        assert_refused(&container, "limits is not valid", 800);
    }
    assert_refused(&gpu.bare().mount(gpu.shim.preload()), "has no limits", 800);
}

/// systemd mounts over `/run`, in a container that is allowed to.
#[test]
fn mounting_over_run_does_not_hide_the_library() {
    let gpu = Gpu::null(Glibc::Host);
    let script = gpu.path("script");
    let client = Glibc::Host.client("-DDLSYM");
    fs::write(&script, format!("mount -t tmpfs tmpfs /run; {client}")).unwrap();
    let error = (gpu.share(memory(1024))).error(&format!("sh {}", script.display()));
    assert!(error.contains("nothing is mounted over"), "{error}");
}

#[test]
fn a_ledger_that_was_cut_short_is_refused() {
    let gpu = Gpu::simulated("T4:1");
    let container = gpu.share(memory(1024));
    fs::write(container.file("ledger"), "").unwrap();
    assert_refused(&container, "it is damaged", 304);
}

#[test]
fn a_ledger_full_of_garbage_is_mended() {
    let gpu = Gpu::simulated("T4:1");
    let container = gpu.share(memory(1024));
    fs::write(container.file("ledger"), [0xff; 32 << 10]).unwrap();
    assert_eq!(container.hold(512).1, [1024, 256]);
}

#[test]
fn a_privileged_container_cannot_stray_onto_another_gpu() {
    let gpu = Gpu::simulated("T4:2");
    let container = gpu.share(memory(1024)).env("CUDA_VISIBLE_DEVICES", "1,0");
    assert_refused(
        &container,
        "belongs to none of this container's claims",
        800,
    );
}

#[test]
fn a_process_that_should_be_an_mps_client_and_is_not_fails() {
    let gpu = Gpu::simulated("T4:1");
    let container = mps_client(&gpu, 0);
    assert_refused(&container, "check the MPS daemon's pod", 805);
    let elsewhere = container.env("CUDA_MPS_PIPE_DIRECTORY", "/run/elsewhere");
    assert_refused(&elsewhere, "unset the variable", 805);
}

#[test]
fn a_user_that_the_mps_server_would_keep_waiting_fails() {
    let gpu = Gpu::simulated("T4:1");
    assert_refused(
        &mps_client(&gpu, 1000),
        "set securityContext.runAsUser to 0",
        800,
    );
}

#[test]
fn a_container_whose_claims_clash_fails() {
    let gpu = Gpu::simulated("T4:2");
    let another = |uuid| gpu.shim.add_share("other", 0, uuid, memory(512)).unwrap();
    let same_gpu = gpu.share(memory(1024)).mount(another(&gpu.uuid));
    assert_refused(&same_gpu, "names two shares of", 800);
    let second = gpu.state().remove(1).uuid;
    assert_refused(
        &mps_client(&gpu, 0).mount(another(&second)),
        "an MPS request beside another",
        800,
    );
}

#[test]
fn a_newer_version_of_a_hooked_function_is_withheld() {
    let gpu = Gpu::null(Glibc::Host);
    let mut command = gpu
        .share(memory(1024))
        .command("lookup resolve cuMemAlloc 99000 0");
    let output = command.output().unwrap();
    assert_eq!(output.stdout, b"none\n");
    assert!(output.stderr.ends_with(b"upgrade Aliquot\n"));
}
