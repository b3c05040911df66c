//! `kubectl` and other programs, for what they do with less ado than the client.

use std::env;
use std::path::Path;
use std::process::Command;

/// Returns what the command printed.
#[track_caller]
pub fn kubectl(args: &[&str]) -> String {
    expect(run("kubectl", args))
}

/// [`kubectl`] with the words of one line, which has no quoting.
#[track_caller]
pub fn kubectl_line(line: &str) -> String {
    kubectl(&Vec::from_iter(line.split_whitespace()))
}

/// Returns what the program printed, and if it failed, its errors too.
pub fn run(program: &str, args: &[&str]) -> Result<String, String> {
    output_of(Command::new(program).args(args))
}

/// Like [`run`].
pub fn output_of(command: &mut Command) -> Result<String, String> {
    // For the check that KUBECONFIG is set.
    crate::client();
    let output = (command.output()).map_err(|error| format!("cannot run {command:?}: {error}"))?;
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|out| String::from_utf8_lossy(out));
    if output.status.success() {
        Ok(stdout.into_owned())
    } else {
        Err(format!("{command:?} failed: {stdout}{stderr}"))
    }
}

#[track_caller]
pub(crate) fn expect(output: Result<String, String>) -> String {
    match output {
        Ok(output) => output,
        Err(failure) => panic!("{failure}"),
    }
}

/// How a run of `kubectl aliquot` went.
#[derive(Debug)]
pub struct Ran {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

/// Runs `kubectl aliquot` with these words, which kubectl finds beside the running test.
pub fn aliquot(words: &str) -> Ran {
    crate::client();
    let test = env::current_exe().expect("the test has a path");
    let built = test.ancestors().skip(1).take(2).map(Path::to_owned);
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(built.chain(env::split_paths(&path))).expect("it is a PATH");
    let mut command = Command::new("kubectl");
    command.env("PATH", path).arg("aliquot");
    let output = command.args(words.split_whitespace()).output();
    let output = output.expect("kubectl is on the PATH");
    Ran {
        succeeded: output.status.success(),
        stdout: String::from_utf8_lossy(&output.stdout).into(),
        stderr: String::from_utf8_lossy(&output.stderr).into(),
    }
}

impl Ran {
    /// What it printed. It must have succeeded, without a warning.
    #[track_caller]
    pub fn text(self) -> String {
        assert!(
            self.succeeded && self.stderr.is_empty(),
            "{}{}",
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.text()).expect("it prints JSON")
    }
}
