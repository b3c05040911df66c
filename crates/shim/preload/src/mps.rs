//! Makes sure that a process whose claim uses MPS is a client, under its claim's thread limit.
//!
//! Without these checks, a process that cannot find the daemon runs unlimited or hears only that
//! the GPU is busy, and a process of the wrong user waits for ever.

use alloc::format;
use alloc::string::ToString;
use core::ffi::CStr;

use crate::contract::{MPS_EXIT, MPS_LOG_DIR, MPS_PIPE_DIR, Mps};
use crate::cuda::{self, Device, DeviceAttribute, MPS_CONNECTION_FAILED, NOT_PERMITTED};
use crate::ffi::Result;
use crate::sys::{self, File, SECOND};

const PIPE_DIRECTORY: &CStr = c"CUDA_MPS_PIPE_DIRECTORY";
const THREAD_PERCENTAGE: &CStr = c"CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";
/// Terminating a client takes milliseconds. A server that takes this long serves nobody any more.
const LONGEST_TERMINATION: u64 = 10 * SECOND;

/// Runs before the driver reads its variables, and restores those that ssh, sudo or a launcher
/// has dropped.
pub fn prepare(mps: Mps) -> Result {
    let uid = sys::geteuid();
    if let Some(user) = mps.user.filter(|user| *user != u64::from(uid)) {
        return Err(NOT_PERMITTED.because(format_args!(
            "this process runs as user {uid}, but its claim's MPS server admits only user {user}; \
             set securityContext.runAsUser to {uid}, or on driver 570 and later set \
             sharing.mpsConfig.multiUser to true"
        )));
    }
    match sys::variable(PIPE_DIRECTORY) {
        Some(dir) if dir.trim_end_matches('/') == MPS_PIPE_DIR => {}
        Some(dir) => {
            return Err(MPS_CONNECTION_FAILED.because(format_args!(
                "CUDA_MPS_PIPE_DIRECTORY is {dir:?}, but this claim's MPS daemon is at \
                 {MPS_PIPE_DIR}; unset the variable"
            )));
        }
        None => sys::set_variable(PIPE_DIRECTORY, MPS_PIPE_DIR),
    }
    if let Some(most) = mps.threads {
        let asked = sys::variable(THREAD_PERCENTAGE);
        if !asked.is_some_and(|asked| is_within(&asked, most)) {
            sys::set_variable(THREAD_PERCENTAGE, &most.to_string());
        }
    }
    Ok(())
}

/// The driver ignores a percentage of zero, so that is no limit at all.
fn is_within(percentage: &str, most: u64) -> bool {
    let (whole, fraction) = percentage.split_once('.').unwrap_or((percentage, ""));
    let has_fraction = fraction.bytes().any(|digit| digit != b'0');
    let rounded_up = (whole.parse::<u32>()).map(|n| u64::from(n) + u64::from(has_fraction));
    fraction.bytes().all(|digit| digit.is_ascii_digit())
        && rounded_up.is_ok_and(|n| (1..=most).contains(&n))
}

/// Fails unless the process is an MPS client. Drivers before r545 cannot tell, and there
/// exclusive-process mode refuses the context instead.
pub fn verify(device: Device) -> Result {
    if cuda::attribute(device, DeviceAttribute::MpsEnabled) == Ok(0) {
        return Err(MPS_CONNECTION_FAILED.because(format_args!(
            "this claim uses MPS, but no daemon answers at {MPS_PIPE_DIR}; check the MPS daemon's \
             pod on this node, in Aliquot's namespace, and then restart this process"
        )));
    }
    Ok(())
}

/// A daemon outlives an upgrade, and an earlier release's supervisor does not listen.
pub fn can_leave() -> bool {
    sys::exists(&format!("{MPS_LOG_DIR}/{MPS_EXIT}"))
}

/// Has the server end this process's GPU work, after which it can die without harm to other clients.
/// If no supervisor listens, there is no server left to harm.
pub fn leave() {
    if let Some(call) = File::connect(&format!("{MPS_LOG_DIR}/{MPS_EXIT}")) {
        call.wait_for_input(LONGEST_TERMINATION);
    }
}

#[cfg(test)]
mod tests {
    use super::is_within;

    #[test]
    fn a_process_may_only_lower_its_thread_percentage() {
        for lower in ["25", "25.0", "24.9", "0.5"] {
            assert!(is_within(lower, 25), "{lower}");
        }
        for other in ["26", "25.1", "0", "0.0", "", "-1", "1.0e2", "all"] {
            assert!(!is_within(other, 25), "{other}");
        }
    }
}
