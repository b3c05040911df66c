//! The program that the runtime runs in a container, to stop it if the shim cannot load.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use aliquot_shim::{CHECK_PATH, Mount};

use crate::container::Container;
use crate::gpu::{Gpu, memory};
use crate::programs::Glibc;

const LIBRARY: &str = "libaliquot_shim.so";

#[track_caller]
fn assert_stopped(container: &Container, before: &str, reason: &str) {
    let error = container.error(&format!("{before} {CHECK_PATH}"));
    let last = error.lines().last().unwrap();
    assert!(
        last.starts_with("aliquot: ") && last.contains(reason),
        "{error}"
    );
}

#[test]
fn it_passes_for_any_user_in_an_image_that_has_nothing_else() {
    let gpu = Gpu::null(Glibc::Host);
    let root = gpu.path("image");
    for Mount {
        path, host_path, ..
    } in gpu.shim.preload()
    {
        let path = root.join(path.strip_prefix("/").unwrap());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::copy(host_path, path).unwrap();
    }
    let mut command = Command::new("chroot");
    command
        .arg("--userspec=12345:12345")
        .arg(root)
        .arg(CHECK_PATH);
    let output = command.output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
}

#[test]
fn a_file_that_the_containers_user_may_not_read_stops_it() {
    for name in [LIBRARY, "ld.so.preload"] {
        let gpu = Gpu::null(Glibc::Host);
        let container = gpu.share(memory(1024));
        fs::set_permissions(container.file(name), Permissions::from_mode(0o400)).unwrap();
        let reason = format!("{name} is forbidden");
        assert_stopped(&container, "setpriv --reuid=12345", &reason);

        crate::files::install(gpu.path(""));
        container.run(&format!("setpriv --reuid=12345 {CHECK_PATH}"));
    }
}

#[test]
fn a_library_that_may_not_be_run_stops_it() {
    let gpu = Gpu::null(Glibc::Host);
    let script = gpu.path("script");
    let remount = format!("mount -o remount,bind,noexec /etc/aliquot/{LIBRARY}; exec $1");
    fs::write(&script, remount).unwrap();
    let before = format!("sh {}", script.display());
    assert_stopped(&gpu.share(memory(1024)), &before, "is on a noexec mount");
}

#[test]
fn a_library_that_was_cut_short_stops_it() {
    let gpu = Gpu::null(Glibc::Host);
    let mounts = gpu.shim.preload();
    let whole = fs::read(&mounts[0].host_path).unwrap();
    // The library goes in last, because the programs that set the container up would crash on half
    // of it.
    let script = gpu.path("script");
    let cut = gpu.path("cut");
    let bind = format!(
        "mount --bind {} /etc/aliquot/{LIBRARY}; exec $1",
        cut.display()
    );
    fs::write(&script, bind).unwrap();
    for length in [0, 50, 4096, whole.len() - 1] {
        fs::write(&cut, &whole[..length]).unwrap();
        let before = format!("sh {}", script.display());
        assert_stopped(&gpu.share(memory(1024)), &before, "is damaged");
    }
}

#[test]
fn another_list_of_libraries_in_place_of_ours_stops_it() {
    let gpu = Gpu::null(Glibc::Host);
    fs::write(gpu.path("list"), "libm.so.6\n").unwrap();
    let container = gpu.share(memory(1024)).mount([Mount {
        path: "/etc/ld.so.preload".into(),
        host_path: gpu.path("list"),
        writable: false,
    }]);
    assert_stopped(&container, "", "does not name Aliquot's library");
}
