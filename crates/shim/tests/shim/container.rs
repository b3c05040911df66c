//! Runs programs with the shim's mounts, over a `/run` and an `/etc` that nothing else sees.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};

use aliquot_shim::Mount;

use crate::programs::Glibc;

/// Takes triples of options, source and target, then `--` and the command.
const ENTER: &str = r#"
    mount -t tmpfs tmpfs /run
    mkdir /run/upper /run/work
    mount -t overlay -o lowerdir=/etc,upperdir=/run/upper,workdir=/run/work overlay /etc
    while [ "$1" != -- ]; do
        if [ -d "$2" ]; then mkdir -p "$3"; else mkdir -p "${3%/*}" && { [ -e "$3" ] || : >"$3"; }; fi
        mount -o "$1" "$2" "$3"
        shift 3
    done
    shift
    # NVIDIA's libraries would create device nodes in the machine's own /dev.
    exec setpriv --bounding-set=-mknod env "$@"
"#;

#[derive(Clone, Default)]
pub struct Container {
    mounts: Vec<Mount>,
    variables: BTreeMap<String, String>,
}

impl Container {
    pub fn mount(mut self, mounts: impl IntoIterator<Item = Mount>) -> Self {
        self.mounts.extend(mounts);
        self
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// The host's file behind the mount that has this name.
    pub fn file(&self, name: &str) -> PathBuf {
        let mount = self.mounts.iter().find(|mount| mount.path.ends_with(name));
        mount.unwrap().host_path.clone()
    }

    /// A first word of `memory`, `work`, `orders`, `lookup` or `host` names a test program.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new("unshare");
        command.args(["--mount", "--propagation=private", "sh", "-ec", ENTER, "sh"]);
        for mount in &self.mounts {
            let options = if mount.writable { "bind" } else { "bind,ro" };
            command.arg(options).args([&mount.host_path, &mount.path]);
        }
        let mut words: Vec<_> = line.split_whitespace().map(String::from).collect();
        if matches!(
            words[0].as_str(),
            "memory" | "work" | "orders" | "lookup" | "host"
        ) {
            words[0] = Glibc::Host.program(&words[0]);
        }
        let variables = self.variables.iter();
        command.args(["--", "-i"]);
        command.args(variables.map(|(name, value)| format!("{name}={value}")));
        command.args(words);
        command
    }

    /// What the program prints. It must succeed, and say nothing else.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        let status = output.status;
        assert!(
            status.success() && errors.is_empty(),
            "{line}: {status}: {errors}"
        );
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    }

    #[track_caller]
    pub fn numbers<const N: usize>(&self, line: &str) -> [u64; N] {
        numbers(&self.run(line))
    }

    /// What the program complains of. It must fail.
    #[track_caller]
    pub fn error(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{line}");
        String::from_utf8(output.stderr).unwrap()
    }

    pub fn start(&self, line: &str) -> Running {
        Running::start(&mut self.command(line))
    }

    /// Starts a program that says when it is ready, and then waits to be told to go.
    pub fn prepare(&self, line: &str) -> Running {
        let mut running = self.start(line);
        assert_eq!(running.line(), "ready");
        running
    }

    /// A process that holds that many MiB, with the total and free MiB that it then sees.
    pub fn hold(&self, mib: u64) -> (Running, [u64; 2]) {
        let mut running = self.start(&format!("memory hold {mib}"));
        let report = numbers(&running.line());
        (running, report)
    }
}

#[track_caller]
pub fn numbers<const N: usize>(text: &str) -> [u64; N] {
    let numbers = text.split_whitespace().map(|word| word.parse().unwrap());
    numbers.collect::<Vec<_>>().try_into().unwrap()
}

/// A child that is killed on drop.
pub struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Self { child, output }
    }

    /// Keeps its standard error for [`Self::errors`].
    pub fn start_quietly(command: &mut Command) -> Self {
        Self::start(command.stderr(Stdio::piped()))
    }

    /// Waits for it to exit.
    pub fn errors(&mut self) -> String {
        io::read_to_string(self.child.stderr.take().unwrap()).unwrap()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        self.next_line().expect("it exited")
    }

    pub fn next_line(&mut self) -> Option<String> {
        let mut line = String::new();
        (self.output.read_line(&mut line).unwrap() > 0).then(|| line.trim_end().into())
    }

    /// If it has exited, the next line that is read shows that.
    pub fn send(&mut self, line: &str) {
        let _ = writeln!(self.child.stdin.as_mut().unwrap(), "{line}");
    }

    pub fn go(&mut self) {
        self.send("");
    }

    /// Gives it a last line of input, and waits for it to exit.
    pub fn finish(&mut self, line: &str) {
        let _ = writeln!(self.child.stdin.take().unwrap(), "{line}");
        let _ = self.child.wait();
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.pid());
        assert!(
            Command::new("sh")
                .args(["-c", &kill])
                .status()
                .unwrap()
                .success()
        );
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill().and(self.child.wait());
    }
}
