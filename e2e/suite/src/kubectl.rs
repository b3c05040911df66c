//! `kubectl`, for what it does with less ado than the client: `exec`, and printing tables.

use std::process::Command;

/// Returns what the command printed.
#[track_caller]
pub fn kubectl(args: &[&str]) -> String {
    // For the check that KUBECONFIG is set.
    crate::client();
    let output = Command::new("kubectl").args(args).output();
    let output = output.expect("kubectl is on the PATH");
    let stdout = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success(),
        "`kubectl {}` failed: {stdout}{}",
        args.join(" "),
        String::from_utf8_lossy(&output.stderr)
    );
    stdout.into_owned()
}
