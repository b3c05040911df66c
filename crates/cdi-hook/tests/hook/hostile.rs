//! Images whose files are not what their names say. The container starts, and the host is untouched.

use std::fs;

use crate::image::{CUDA, Image, VOLUME, library_dir, mounted};

/// Every path that the hook reads or writes, and the directories above them.
const PATHS: [&str; 11] = [
    "/etc",
    "/etc/ld.so.cache",
    "/etc/ld.so.conf",
    "/etc/nvidia",
    "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf",
    "/usr/local",
    "/usr/local/cuda/compat",
    "/usr/local/cuda/compat/libcuda.so.999.1",
    "/usr/local/nvidia",
    "/usr/local/nvidia/lib64",
    "/usr/local/nvidia/lib64/libcuda.so.1",
];

fn replace(image: &Image, path: &str, command: &str) {
    image.sh(&format!(
        "rm -rf {path}; mkdir -p $(dirname {path}); it={path}; {command}"
    ));
}

#[test]
fn no_link_leads_out_of_the_image() {
    for path in PATHS {
        for (way, name) in [("", ""), ("../../../../../../..", ""), ("", "/secret")] {
            let image = Image::debian().with_driver();
            let host = image.outside("host");
            fs::create_dir(&host).unwrap();
            fs::write(host.join("secret"), "the host's").unwrap();
            replace(
                &image,
                path,
                &format!("ln -s {way}{}{name} $it", host.display()),
            );

            image.run_hook("580.95.05");
            assert_eq!(fs::read_dir(&host).unwrap().count(), 1, "{path}");
            assert_eq!(fs::read(host.join("secret")).unwrap(), b"the host's");
            assert_eq!(
                image.sh("grep -rs \"the host's\" /etc/* || true"),
                "",
                "{path}"
            );
        }
    }
}

#[test]
fn nothing_in_a_files_place_stops_the_container() {
    for path in PATHS {
        for command in [
            "mkfifo $it",
            "mknod $it c 1 5",
            "mkdir $it",
            "ln -s $it $it",
            "echo damaged >$it",
            "truncate -s 100G $it",
        ] {
            let image = Image::debian().with_driver();
            replace(&image, path, command);
            image.run_hook("580.95.05");
            // The FIFO is removed now, because the loader itself would block on it.
            if command.starts_with("mkfifo") && path == "/etc/ld.so.cache" {
                fs::remove_file(image.path(path)).unwrap();
            }
            assert_eq!(image.loaded(CUDA, ""), mounted(CUDA), "{command} at {path}");
        }
    }
}

#[test]
fn a_soname_is_not_taken_for_a_path() {
    let image = Image::debian().with_driver();
    image.add_library("/usr/local/cuda/compat/libcuda.so.999.1", CUDA, None);
    image.add_library("/usr/local/cuda/compat/libother.so.1", "/etc/passwd", None);
    image.add_library(
        "/usr/local/cuda/compat/liblong.so.1",
        &"lib".repeat(100),
        None,
    );
    image.run_hook("580.95.05");
    assert!(!image.path("/etc/passwd").is_symlink());
}

#[test]
fn no_mount_point_is_removed() {
    let image = Image::debian().with_driver();
    replace(
        &image,
        "/usr/local/nvidia/lib64",
        &format!("ln -s {} $it", library_dir()),
    );
    replace(
        &image,
        VOLUME,
        "echo /opt/own >$it; ln -sf $it /etc/ld.so.conf",
    );
    image.run_hook("580.95.05");
    assert_eq!(image.loaded(CUDA, ""), mounted(CUDA));
    assert_eq!(image.sh("cat /etc/ld.so.conf"), "/opt/own");
}
