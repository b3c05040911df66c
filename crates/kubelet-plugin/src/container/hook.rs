//! Puts `aliquot-cdi-hook` on the host, where the container runtime can run it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::{env, io};

use aliquot_gpu::Root;
use atomic_write_file::AtomicWriteFile;
use nix::sys::statvfs::{FsFlags, statvfs};

use crate::args::Args;
use crate::container::limits;
use crate::error::Error;

const PROGRAM: &str = "aliquot-cdi-hook";

/// Copies the hook from beside this program to the host, and returns its path there. This blocks.
pub fn install(args: &Args) -> Result<PathBuf, Error> {
    // NVIDIA's own driver keeps its hook in the kubelet's directory, so SELinux policies allow that.
    // But Talos and hardened hosts mount it `noexec`.
    let on_host = Root::new(&args.host_root, "/").resolve(args.plugin_dir());
    let mount = on_host.and_then(|dir| statvfs(dir.local()).ok());
    let dir = match mount.is_some_and(|mount| mount.flags().contains(FsFlags::ST_NOEXEC)) {
        true => limits::library_dir(&args.run_dir),
        false => args.hook_dir(),
    };
    let path = dir.join(PROGRAM);
    let install = || {
        let mut source = File::open(env::current_exe()?.with_file_name(PROGRAM))?;
        fs::create_dir_all(&dir)?;
        // The file is replaced atomically, because a container may be starting with the old hook.
        let mut file = AtomicWriteFile::open(&path)?;
        io::copy(&mut source, &mut file)?;
        file.set_permissions(Permissions::from_mode(0o500))?;
        file.commit()
    };
    install().map_err(Error::io("install", &path))?;
    Ok(path)
}
