//! Running the driver's programs from a container, with no shell and no chroot: some driver roots
//! have nothing to chroot into.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, io};

use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::installation::MPS_SERVER;
use crate::{Error, Installation};

/// `nvidia-smi` takes seconds on a busy node with eight GPUs.
const TIMEOUT: Duration = Duration::from_secs(20);

/// The driver's programs, ready to run.
#[derive(Debug)]
pub struct Programs {
    driver: Installation,
    /// A directory of links to the driver's files and no others. Their own directory may hold the
    /// host's libc too, which would not match this container's loader.
    links: TempDir,
}

impl Programs {
    pub fn new(driver: Installation) -> Result<Self, Error> {
        let link = || -> io::Result<TempDir> {
            let links = tempfile::tempdir()?;
            // Every user may read the links, because an MPS server runs as its clients' user.
            fs::set_permissions(&links, fs::Permissions::from_mode(0o755))?;
            for (soname, library) in &driver.libraries {
                symlink(library.local(), links.path().join(soname))?;
            }
            if let Ok(server) = driver.program(MPS_SERVER) {
                symlink(server.local(), links.path().join(MPS_SERVER))?;
            }
            Ok(links)
        };
        let links = link().map_err(Error::io("link the driver into", std::env::temp_dir()))?;
        Ok(Self { driver, links })
    }

    pub(crate) fn command(&self, name: &str) -> Result<Command, Error> {
        let mut command = Command::new(self.driver.program(name)?.local());
        command
            .arg0(name)
            .env_clear()
            .env("LD_LIBRARY_PATH", self.links.path())
            .env("PATH", self.links.path())
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        Ok(command)
    }
}

/// Runs `command` with `input`, and returns its standard output. Errors call it `label`.
pub(crate) async fn run(mut command: Command, label: &str, input: &str) -> Result<String, Error> {
    let failed = |output: String| Error::Command {
        command: label.into(),
        output,
    };
    let finish = async {
        let mut child = command.stdin(Stdio::piped()).spawn()?;
        if let Some(mut stdin) = child.stdin.take() {
            // A broken pipe is ignored, because the program's own output explains more.
            let _ = stdin.write_all(input.as_bytes()).await;
        }
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(TIMEOUT, finish).await;
    let output = output.or(Err(failed(format!("no answer in {TIMEOUT:?}"))))?;
    let output = output.map_err(|error| failed(error.to_string()))?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        return Ok(text(&output.stdout));
    }
    let said = text(&[output.stdout, output.stderr].concat());
    Err(failed(format!("{said} ({})", output.status)))
}
