//! `kubectl-aliquot simulate`, run on tiny files.

use std::fs;
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

const NODES: &str = "sn,cpu_milli,memory_mib,gpu,model\na,8000,8192,2,T4\nb,8000,8192,2,A10\n";
const HEADER: &str = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec";

struct Files(TempDir);

impl Files {
    fn new(pods: &str) -> Self {
        let files = Self(TempDir::new().expect("a temporary directory"));
        files.write("nodes.csv", NODES);
        files.write("pods.csv", pods);
        files
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).expect("the file is written");
    }

    fn command(&self, pods: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_kubectl-aliquot"));
        command
            .current_dir(&self.0)
            .args(["simulate", "--nodes", "nodes.csv", "--pods", pods]);
        command
    }

    fn run(&self, args: &[&str]) -> Output {
        self.command("pods.csv")
            .args(args)
            .output()
            .expect("the binary runs")
    }

    fn json(&self, args: &[&str]) -> Value {
        let output = self.run(&[args, &["-o", "json"]].concat());
        assert_eq!(String::from_utf8_lossy(&output.stderr), "");
        serde_json::from_slice(&output.stdout).expect("the output is JSON")
    }
}

fn pods(rows: &str) -> Files {
    Files::new(&format!("{HEADER}\n{rows}\n"))
}

#[test]
fn every_policy_is_held_to_shares_cpu_and_models() {
    for policy in [
        "LeastFragmented",
        "binpack",
        "Spread",
        "first-fit",
        "BestFit",
        "FGD",
    ] {
        for (row, allocated) in [
            ("p,100,1,1,250,", 100.0),
            ("p,100,1,1,400,", 80.0),
            ("p,8000,1,1,1000,", 50.0),
            ("p,100,1,1,500,T4", 50.0),
            ("p,100,1,2,1000,T4|A10", 100.0),
        ] {
            let report = pods(row).json(&["--policy", policy]);
            assert_eq!(report["allocatedPercent"], allocated, "{policy}: {row}");
        }
    }
}

#[test]
fn a_seed_gives_the_same_replay_alone_as_among_others() {
    let files = pods("a,100,1,1,810,\nb,900,1,1,470,\nc,2000,1,0,0,\nd,1,1,1,130,");
    let several = files.json(&["--seed", "1", "--seeds", "3", "--spread-cpu-pods"]);
    let alone = files.json(&["--seed", "3", "--spread-cpu-pods"]);
    assert_eq!(several["replays"][2], alone["replays"][0]);
}

#[test]
fn a_spreadsheets_export_reads_the_same() {
    let export = "\u{feff}Our pods, May\r\n\r\nGPU Milli;Name;NUM_GPU;cpu_milli;memory_mib\r\n;;;;\r\n 400 ;\"p;q\";1.0;100;1\r\n";
    assert_eq!(
        Files::new(export).json(&[]),
        pods("p,100,1,1,400,").json(&[])
    );
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_cause() {
    for (files, reason) in [
        (pods("\r\np,1,1,1,0.5,"), "line 3: gpu_milli is \"0.5\""),
        (pods("p,1,000,1,1,500,T4"), "line 2: the row has 7 cells"),
        (pods("p,\u{1b}[2J,1,1,500,"), r#"cpu_milli is "\u{1b}[2J""#),
        (
            pods("Total,1,1,1,500,"),
            "line 2: \"Total\" looks like a row of totals",
        ),
        (pods("p,1,1,0,0,"), "asks for a GPU"),
        (pods(""), "no rows below its header"),
        (
            Files::new("name,cpu_milli,num_gpu\n"),
            "line 1: the header lacks memory_mib, gpu_milli",
        ),
    ] {
        let output = files.run(&[]);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(1) && error.contains(reason),
            "{error}"
        );
    }
}

#[test]
fn a_model_that_no_node_has_is_pointed_out() {
    let output = pods("p,1,1,1,500,t4").run(&[]);
    assert!(String::from_utf8_lossy(&output.stderr).contains("\"t4\", which no node has"));
}

#[test]
fn a_files_name_stays_text_in_the_chart() {
    let (files, name) = (pods(""), "<b>&.csv");
    files.write(name, &format!("{HEADER}\np,1,1,1,500,\n"));
    assert!(
        files
            .command(name)
            .args(["--svg", "out.svg"])
            .output()
            .unwrap()
            .status
            .success()
    );
    let svg = fs::read_to_string(files.0.path().join("out.svg")).unwrap();
    assert!(svg.contains(">&lt;b&gt;&amp;.csv<"), "{svg}");
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let files = pods("p,1,1,1,500,");
    let output = files
        .command("pods.csv")
        .stdout(Stdio::from(writer))
        .output()
        .unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
}
