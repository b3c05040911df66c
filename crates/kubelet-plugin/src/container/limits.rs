//! Installs the shim on this node, and gives it the limits of each granted request.

use std::fs;
use std::path::{Path, PathBuf};

use aliquot_api::{Booking, Bytes, Gpu, Grant, GrantedRequest, Percent, Sharing};
use aliquot_gpu::{ContainerFiles, FileMount, Hook, Stage};
use aliquot_shim::{CHECK_PATH, Limits, Managed, Mps, ResizeError, Shim};

use crate::error::Error;
use crate::system::{selinux, tmpfs};

/// Running containers keep their library through an upgrade, so there is room for fifty versions.
const LIBRARY_DIR_SIZE: Bytes = Bytes::mib(32);

/// The directory of the shim's library, which is a tmpfs that allows execution.
pub fn library_dir(run_dir: &Path) -> PathBuf {
    run_dir.join("shim")
}

/// Puts the shim where containers can run it. This blocks.
pub fn install(run_dir: &Path) -> Result<Shim, Error> {
    let dir = library_dir(run_dir);
    (fs::create_dir_all(&dir))
        .and_then(|()| tmpfs::ensure_executable(&dir, LIBRARY_DIR_SIZE))
        .map_err(Error::io("set up", &dir))?;
    let install = || Shim::install(dir, run_dir.join("shares"), Box::new(tmpfs::PerGpu));
    Ok(selinux::making_programs(install)?)
}

/// This blocks.
pub fn uninstall(run_dir: &Path) -> Result<(), Error> {
    let dir = library_dir(run_dir);
    tmpfs::remove(&dir).map_err(Error::io("remove", dir))
}

/// Creates the files of each of the grant's requests, and returns what each adds to a container. A
/// request that has no limits gets no library. This blocks.
pub fn files(
    shim: &Shim,
    grant: &Grant,
    gpus: &[Gpu],
) -> Result<Vec<ContainerFiles>, aliquot_shim::Error> {
    let of_request = |(index, request): (usize, &GrantedRequest)| {
        let is_limited = is_limited(request, gpus);
        let mut mounts = if is_limited { shim.preload() } else { vec![] };
        for (gpu, booking) in &request.gpus {
            if is_limited {
                let (claim, limits) = (grant.claim.uid.as_str(), limits(request, booking));
                mounts.extend(shim.add_share(claim, index, gpu.as_str(), limits)?);
            } else {
                mounts.push(shim.whole(gpu.as_str()));
            }
        }
        let mounts = mounts.into_iter().map(|mount| FileMount {
            path: mount.path,
            host_path: mount.host_path,
            writable: mount.writable,
        });
        let check = is_limited.then(|| Hook {
            stage: Stage::StartContainer,
            path: CHECK_PATH.into(),
            args: Vec::new(),
        });
        Ok(ContainerFiles {
            mounts: mounts.collect(),
            hooks: check.into_iter().collect(),
            ..ContainerFiles::default()
        })
    };
    grant.requests.iter().enumerate().map(of_request).collect()
}

/// Gives each of the grant's shares the limits that the grant has now. If one refuses, those before it
/// have changed already, and a call with the earlier grant puts them back. This blocks.
pub fn resize(shim: &Shim, grant: &Grant, gpus: &[Gpu]) -> Result<(), ResizeError> {
    let requests = grant.requests.iter().enumerate();
    for (index, request) in requests.filter(|(_, request)| is_limited(request, gpus)) {
        for (gpu, booking) in &request.gpus {
            let (claim, limits) = (grant.claim.uid.as_str(), limits(request, booking));
            shim.resize_share(claim, index, gpu.as_str(), limits)?;
        }
    }
    Ok(())
}

fn is_limited(request: &GrantedRequest, gpus: &[Gpu]) -> bool {
    let is_mps = matches!(request.sharing, Sharing::Mps(_));
    // A whole GPU needs a limit too if an admin has reserved some of its memory.
    let has_reserve =
        |gpu: &Gpu| gpu.reserved_memory.is_some() && request.gpus.contains_key(&gpu.uuid);
    let is_share = !request.is_mig() && (!request.whole || gpus.iter().any(has_reserve));
    !request.admin && (is_share || is_mps || request.is_managed())
}

fn limits(request: &GrantedRequest, booking: &Booking) -> Limits {
    let bytes = |size: Bytes| size.as_mib() << 20;
    let percent = |percent: Percent| u64::from(percent.get());
    let mut limits = Limits {
        memory: bytes(booking.managed.map_or(booking.memory, |m| m.memory)),
        max_memory: booking.max_memory.map(bytes),
        bookable: booking.bookable.map(bytes),
        managed: booking.managed.map(|managed| Managed {
            resident_memory: bytes(booking.memory),
            quantum_ms: u64::from(managed.quantum_seconds) * 1000,
        }),
        ..Limits::default()
    };
    match &request.sharing {
        Sharing::TimeSlicing { .. } => limits.compute = booking.compute.map(percent),
        Sharing::Mps(client) => {
            limits.mps = Some(Mps {
                user: client.audience.user.map(u64::from),
                threads: client.thread_percentage.map(percent),
                process_memory: booking.process_memory_limit.map(bytes),
            });
        }
    }
    limits
}
