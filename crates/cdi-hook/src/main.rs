//! The OCI hook that fits a container's image to the node's NVIDIA driver.
//!
//! It runs as root on the host, against files that a tenant chose. So it makes the image its own
//! root before it touches any, after which no link leads out, and it neither runs nor loads one. It
//! does so in the runtime's mount namespace, where the image has no volume, `/proc` or `/dev`, and
//! no process of the container can change it meanwhile.
#![forbid(unsafe_code)]

mod compat;
mod image;
mod loader;
mod oci;
mod privileged;
mod shm;

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::{env, io};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use nix::sys::stat::{Mode, umask};
use nix::unistd::chroot;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::image::Editor;
use crate::oci::Container;

const EGL_PROFILE: &str = "/etc/nvidia/nvidia-application-profiles-rc.d/10-container.conf";

/// The hook limits its own memory, because it runs outside the pod's cgroup and the image decides
/// how much there is to read.
const MOST_MEMORY: Option<u64> = Some(256 << 20);

fn main() -> Result<()> {
    let (current, maximum) = (MOST_MEMORY, MOST_MEMORY);
    setrlimit(Resource::As, Rlimit { current, maximum })?;
    let program = env::args().next().unwrap_or_default();
    let container = Container::read(io::stdin(), &program)?;
    // The runtime runs this once for each request, and each run does the whole job.
    let requests = &container.requests;
    let request = requests.first().context("the container has no GPU")?;
    let gpus: BTreeSet<_> = requests.iter().flat_map(|r| r.gpus.clone()).collect();
    let namespace = (container.has_every_device)
        .then(|| File::open(format!("/proc/{}/ns/mnt", container.pid)))
        .transpose()
        .context("cannot open the container's mount namespace")?;

    if let Some((shm, part)) = container
        .shm
        .as_deref()
        .zip(requests.iter().find_map(|r| r.shm.as_ref()))
    {
        shm::resize(shm, part).with_context(|| format!("cannot resize {}", shm.display()))?;
    }

    umask(Mode::from_bits_truncate(0o022));
    enter(&container.root)?;
    let editor = Editor::around(&container.mounts);
    loader::configure(&editor, request)?;
    editor.write(EGL_PROFILE, egl_profile(&gpus))?;

    if let Some(namespace) = namespace {
        setns(namespace, CloneFlags::CLONE_NEWNS).context("cannot enter the container")?;
        enter(&container.root)?;
        let others = request.node_gpus.difference(&gpus).copied();
        let capabilities = requests.iter().flat_map(|r| &r.capabilities);
        privileged::close_others(others, &Vec::from_iter(capabilities))
            .context("cannot close other pods' GPUs to the privileged container")?;
    }
    Ok(())
}

fn enter(root: &Path) -> Result<()> {
    let entered = env::set_current_dir(root).and_then(|()| Ok(chroot(".")?));
    entered.with_context(|| format!("cannot enter {}", root.display()))
}

/// The profile that hides other GPUs. Without it, EGL and Vulkan also list those that the container
/// cannot open.
fn egl_profile(minors: &BTreeSet<u64>) -> String {
    let bits = minors.range(..64).map(|minor| 1_u64 << minor);
    let setting = format!(r#"["EGLVisibleDGPUDevices",{:#x}]"#, bits.sum::<u64>());
    format!(
        r#"{{"profiles":[{{"name":"aliquot","settings":{setting}}}],"rules":[{{"pattern":[],"profile":"aliquot"}}]}}"#
    )
}
