//! `nvidia-cuda-mps-control`: starts the daemon and owns its files, or acts as the front end.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::socket::{Backlog, UnixAddr, bind, listen};
use nix::sys::stat::Mode;
use nix::unistd::{dup2_stderr, dup2_stdin, dup2_stdout, fork, getuid, mkfifo, setsid};
use nvidia_sim_protocol::Driver;
use nvidia_sim_protocol::mps::{self, Role};

use super::{Settings, daemon};

/// The real daemon's limit: the path of its longest socket must fit in a `sockaddr_un`.
const LONGEST_PIPE_DIRECTORY: usize = 87;
const PID_FILE: &str = "nvidia-cuda-mps-control.pid";
const LOG_PIPE: &str = "log";

/// The real program reports no bad flag: with any that it does not know, it acts as the front end.
pub fn run() -> Result<()> {
    let mut flags: Vec<_> = env::args().skip(1).collect();
    let is_multi_user = |flag: &mut String| {
        ["-M", "-multiuser-server", "--multiuser-server"].contains(&flag.as_str())
            && has_multi_user()
    };
    let multi_user = flags.extract_if(.., is_multi_user).count() > 0;
    let directory = mps::pipe_directory();
    match flags.as_slice() {
        [flag] if flag == "-f" || flag == "-d" => run_daemon(&directory, flag == "-d", multi_user),
        _ => run_front_end(&directory),
    }
}

fn has_multi_user() -> bool {
    let state = Driver::open().and_then(|mut driver| driver.state());
    state.is_ok_and(|state| state.driver_version.has_multi_user_mps())
}

fn run_front_end(directory: &Path) -> Result<()> {
    let mut daemon = mps::connect(directory, &Role::FrontEnd)
        .map_err(|_| anyhow!("Cannot find MPS control daemon process"))?;
    for line in io::stdin().lines() {
        // The daemon answers `quit` by closing the connection.
        let Ok(reply) = daemon.call::<Vec<String>>(&line?) else {
            break;
        };
        reply.iter().for_each(|line| println!("{line}"));
    }
    Ok(())
}

fn run_daemon(directory: &Path, in_background: bool, multi_user: bool) -> Result<()> {
    if multi_user && !getuid().is_root() {
        bail!("Only the root user may start a multi-user daemon");
    }
    if !directory.is_dir() {
        fs::create_dir(directory)
            .and_then(|()| set_mode(directory, 0o777))
            .map_err(|_| {
                anyhow!(
                    "Cannot access CUDA_MPS_PIPE_DIRECTORY={}",
                    directory.display()
                )
            })?;
    }
    if directory.as_os_str().len() > LONGEST_PIPE_DIRECTORY {
        // The real daemon does not say why, either.
        process::exit(1);
    }
    let lock = create(&directory.join("control_lock"))?;
    if lock.try_lock().is_err() {
        bail!("An instance of this daemon is already running");
    }
    let listener = bind_socket(&directory.join("control"), 0o666)?;
    bind_socket(&directory.join("control_privileged"), 0o755)?;
    let log_pipe = directory.join(LOG_PIPE);
    if !log_pipe.exists() {
        mkfifo(&log_pipe, Mode::empty())?;
        set_mode(&log_pipe, 0o777)?;
    }
    let mut pid_file = create(&directory.join(PID_FILE))?;
    let server_log = if in_background { Some(detach()?) } else { None };
    io::Write::write_all(&mut pid_file, process::id().to_string().as_bytes())?;

    println!(
        "Starting control daemon using socket {}/control",
        directory.display()
    );
    let defaults = Settings {
        multi_user,
        active_thread_percentage: mps::percentage_from_environment().unwrap_or(100.0),
        memory_limits_mib: Default::default(),
    };
    let _front_end = daemon::run(listener, defaults, server_log);

    // The sockets and the lock file stay, so their presence says nothing about the daemon.
    for name in [PID_FILE, LOG_PIPE] {
        fs::remove_file(directory.join(name)).with_context(|| format!("removing {name}"))?;
    }
    // Exiting closes the front end's connection with everything else, so `quit` returns only once
    // another daemon could start.
    drop(lock);
    process::exit(0)
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn create(path: &Path) -> Result<File> {
    File::create(path)
        .and_then(|file| set_mode(path, 0o666).map(|()| file))
        .with_context(|| format!("creating {}", path.display()))
}

fn bind_socket(path: &Path, mode: u32) -> Result<UnixListener> {
    if path.exists() {
        fs::remove_file(path)?;
    }
    let socket = mps::packet_socket()?;
    bind(socket.as_raw_fd(), &UnixAddr::new(path)?)
        .with_context(|| format!("binding {}", path.display()))?;
    set_mode(path, mode)?;
    listen(&socket, Backlog::MAXCONN)?;
    Ok(socket.into())
}

/// Continues in a child that writes to `control.log`, and returns `server.log`. Logs that cannot
/// be written are discarded.
fn detach() -> Result<File> {
    let directory =
        env::var_os("CUDA_MPS_LOG_DIRECTORY").map_or("/var/log/nvidia-mps".into(), PathBuf::from);
    let null = || File::options().read(true).write(true).open("/dev/null");
    let log = |name| {
        File::options()
            .create(true)
            .append(true)
            .open(directory.join(name))
            .or_else(|_| null())
    };
    let (control_log, server_log) = (log("control.log")?, log("server.log")?);

    // SAFETY: no other thread has been started, so the child inherits no lock that is held.
    if unsafe { fork() }?.is_parent() {
        process::exit(0);
    }
    setsid()?;
    dup2_stdin(null()?)?;
    dup2_stdout(&control_log)?;
    dup2_stderr(&control_log)?;
    Ok(server_log)
}
