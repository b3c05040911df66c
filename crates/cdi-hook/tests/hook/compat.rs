//! Which `libcuda` a program gets, in an image that has one of its own.

use crate::image::{COMPILER, CUDA, Image, mounted};

const DIR: &str = "/usr/local/cuda-12.9/compat";
const NOTE: &str = r#"{"format":1,"CUDA version":"12.9","driver":[535,550,575],"device":[1,2]}"#;

/// As in CUDA's images, `/usr/local/cuda` leads through an absolute link.
fn image_with_compat(note: Option<&str>) -> Image {
    let image = Image::debian();
    image.add_library(&format!("{DIR}/libcuda.so.575.57.08"), CUDA, note);
    let compiler = format!("{DIR}/libnvidia-ptxjitcompiler.so.575.57.08");
    image.add_library(&compiler, COMPILER, None);
    image.sh("ln -s /usr/local/cuda-12.9 /usr/local/cuda");
    image
}

/// An image whose loader cache already names the compat library, as vLLM's did.
fn image_that_caches_compat(note: Option<&str>) -> Image {
    let image = image_with_compat(note);
    image.sh("echo /usr/local/cuda/compat >/etc/ld.so.conf.d/00-compat.conf; /sbin/ldconfig");
    image.with_driver()
}

/// Whether a program gets the image's own `libcuda`, by every way that it has of asking.
#[track_caller]
fn uses_compat(image: &Image) -> bool {
    let look = || {
        let gke = "LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64";
        [(CUDA, ""), (CUDA, gke), (COMPILER, "")].map(|(name, variables)| {
            let file = image.loaded(name, variables);
            assert!(file.starts_with(DIR) || file == mounted(name), "{file}");
            file.starts_with(DIR)
        })
    };
    let answers = look();
    assert_eq!(answers, [answers[0]; 3]);
    image.sh("/sbin/ldconfig");
    assert_eq!(look(), answers, "after ldconfig");
    answers[0]
}

#[test]
fn an_older_one_in_the_cache_gives_way_to_the_nodes_driver() {
    let image = image_that_caches_compat(None);
    assert!(image.loaded(CUDA, "").starts_with(DIR));
    image.run_hook("580.95.05");
    assert!(!uses_compat(&image));
}

#[test]
fn a_newer_one_is_used_by_nvidias_rule() {
    for (note, driver, is_used) in [
        (None, "570.86.10", true),
        (None, "575.51.03", false),
        (Some(NOTE), "550.163.01", true),
        (Some(NOTE), "570.86.10", false),
        (Some(NOTE), "575.51.03", true),
        (Some(NOTE), "575.57.08", false),
        (Some(NOTE), "575.64", false),
        (Some("{not JSON"), "570.86.10", true),
    ] {
        let unlisted = image_with_compat(note).with_driver();
        for image in [unlisted, image_that_caches_compat(note)] {
            image.run_hook(driver);
            assert_eq!(uses_compat(&image), is_used, "{note:?} on {driver}");
        }
    }
}

#[test]
fn of_two_neither_is_used() {
    let image = image_with_compat(None).with_driver();
    image.add_library(&format!("{DIR}/libcuda.so.580.65.06"), CUDA, None);
    image.run_hook("550.163.01");
    assert!(!uses_compat(&image));
}
