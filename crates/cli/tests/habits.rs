//! What every command has in common with kubectl, against a server that has nothing of Aliquot's.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;

use serde_json::json;
use tempfile::TempDir;

/// Serves a table of one pod in the namespace `team`, and a 404 for everything else.
fn serve(listener: &TcpListener) {
    for mut stream in listener.incoming().flatten() {
        let head = BufReader::new(&stream).lines().map_while(Result::ok);
        let head: Vec<_> = head.take_while(|line| !line.is_empty()).collect();
        let (status, body) = match head
            .concat()
            .starts_with("GET /api/v1/namespaces/team/pods?")
        {
            true => (200, r#"{"rows": [{"cells": ["web-0"], "object": null}]}"#),
            false => (404, "404 page not found"),
        };
        let length = body.len();
        // The write may fail, since the client can exit after another request's answer.
        let _ = write!(
            stream,
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
        );
    }
}

/// Runs the program under the name `program`. Returns its output and its errors.
fn run(program: &str, args: &[&str]) -> (String, String) {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
    let server = format!("http://{}", listener.local_addr().expect("it is bound"));
    thread::spawn(move || serve(&listener));
    let config = json!({
        "current-context": "plain",
        "clusters": [{"name": "test", "cluster": {"server": server}}],
        "contexts": [
            {"name": "plain", "context": {"cluster": "test"}},
            {"name": "teamwork", "context": {"cluster": "test", "namespace": "team"}},
        ],
    });
    let dir = TempDir::new().expect("a temporary directory");
    fs::write(dir.path().join("config"), config.to_string()).expect("the file is written");
    let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-aliquot"));
    command
        .arg0(program)
        .args(args)
        .current_dir(&dir)
        .env_clear()
        .env("KUBECONFIG", "config");
    let output = command.output().expect("the binary runs");
    [output.stdout, output.stderr]
        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
        .into()
}

fn error(args: &[&str]) -> String {
    run("kubectl-aliquot", args).1
}

fn completions(words: &[&str]) -> Vec<String> {
    let (lines, _) = run("kubectl_complete-aliquot", words);
    let lines = lines
        .strip_suffix(":4\n")
        .expect("it ends with kubectl's directive")
        .lines();
    let values = lines.filter_map(|line| line.split('\t').next());
    values.map(Into::into).collect()
}

#[test]
fn a_cluster_without_aliquot_is_called_that() {
    for args in [&["inspect"][..], &["top"], &["cordon", "node-1", "0"]] {
        assert!(
            error(args).contains("Aliquot is not installed"),
            "{}",
            error(args)
        );
    }
}

#[test]
fn a_bad_flag_or_name_is_named() {
    assert!(error(&["inspect", "--context", "nowhere"]).contains("nowhere"));
    assert!(error(&["--kubeconfig", "absent", "top"]).contains("absent"));
    assert!(error(&["inspect", "a,b"]).contains("invalid value 'a,b'"));
    assert!(error(&["explain", "team/web-0"]).contains("with -n"));
    assert!(error(&["resize", "web-0"]).contains("--memory <SIZE>|--compute <PERCENT>"));
    assert!(error(&["resize", "web-0", "--memory", "4GB"]).contains("use Mi or Gi"));
    assert!(error(&["resize", "deploy/web", "--compute", "5"]).contains("one at a time"));
}

#[test]
fn kubectl_gets_commands_flags_and_the_names_in_the_namespace_so_far() {
    assert_eq!(completions(&["ins"]), ["inspect"]);
    assert_eq!(completions(&["top", "-o", "j"]), ["json"]);
    assert_eq!(completions(&["top", "--context", "t"]), ["teamwork"]);
    assert_eq!(completions(&["explain", "-n", "team", "w"]), ["web-0"]);
    assert_eq!(
        completions(&["--context", "teamwork", "explain", "w"]),
        ["web-0"]
    );
    assert_eq!(completions(&["resize", "-n", "team", "w"]), ["web-0"]);
    assert_eq!(completions(&["explain", "w"]), [""; 0]);
}
