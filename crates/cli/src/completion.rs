//! Shell completion: for `kubectl aliquot` by kubectl's convention, and for `kubectl-aliquot` itself.
//!
//! Either way the shell runs this program again, so names come from the cluster.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use aliquot_api::NodeAllocationState;
use anyhow::Context;
use clap::{ArgMatches, CommandFactory, FromArgMatches};
use clap_complete::env::Shells;
use clap_complete::{ArgValueCandidates, CompleteEnv, CompletionCandidate};
use k8s_openapi::api::core::v1::{Namespace, Pod};
use kube::{Api, Client};

use crate::cluster::Connection;
use crate::output::{self, safe};
use crate::{Cli, ledgers, lists, pods};

const PROGRAM: &str = "kubectl-aliquot";

/// kubectl runs the program of this name, with the words after `aliquot`.
const COMPLETER: &str = "kubectl_complete-aliquot";

/// Set by the scripts that `completion` prints.
const VARIABLE: &str = "ALIQUOT_COMPLETE";

/// Tells kubectl not to fall back on file names.
const NO_FILES: &str = ":4";

/// How long completion waits for the cluster. Any longer would hang the prompt.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(
    after_help = "For `kubectl aliquot`, set up kubectl's own completion, and put a link on \
    your PATH:\n  ln -s kubectl-aliquot kubectl_complete-aliquot"
)]
pub struct Args {
    #[arg(value_parser = Vec::from_iter(Shells::builtins().names()))]
    shell: String,
}

/// Prints the script for a shell.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let shells = Shells::builtins();
    let shell = shells.completer(&args.shell).context("unknown shell")?;
    let mut script = Vec::new();
    shell.write_registration(VARIABLE, PROGRAM, PROGRAM, PROGRAM, &mut script)?;
    output::print(String::from_utf8(script)?.trim())
}

/// Completes a command line, if the shell ran this program for that.
pub fn answer() -> Option<anyhow::Result<()>> {
    CompleteEnv::with_factory(Cli::command)
        .var(VARIABLE)
        .complete();
    is_completer().then(|| {
        let mut words = words();
        if words.len() == 1 {
            words.push(OsString::new());
        }
        let (last, dir) = (words.len() - 1, env::current_dir().ok());
        let found =
            clap_complete::engine::complete(&mut Cli::command(), words, last, dir.as_deref());
        let lines = found.into_iter().flatten().map(|candidate| {
            let value = safe(&candidate.get_value().to_string_lossy()).into_owned();
            match candidate.get_help() {
                Some(help) => format!("{value}\t{help}\n"),
                None => value + "\n",
            }
        });
        output::print(&(lines.collect::<String>() + NO_FILES))
    })
}

fn is_completer() -> bool {
    let program = env::args_os().next().unwrap_or_default();
    Path::new(&program)
        .file_stem()
        .is_some_and(|name| name == COMPLETER)
}

/// The line that is being completed, from the program's name on.
fn words() -> Vec<OsString> {
    match is_completer() {
        true => env::args_os().collect(),
        false => env::args_os()
            .skip_while(|word| word != "--")
            .skip(1)
            .collect(),
    }
}

/// The flags and arguments that come before the word being completed.
fn so_far() -> Option<(Connection, ArgMatches)> {
    let mut words = words();
    words.pop();
    if words.last().is_some_and(|flag| {
        ["-n", "--namespace", "--context", "--claim"]
            .iter()
            .any(|f| flag == f)
    }) {
        words.pop();
    }
    let matches = Cli::command()
        .ignore_errors(true)
        .try_get_matches_from(words)
        .ok()?;
    Some((Connection::from_arg_matches(&matches).ok()?, matches))
}

pub fn contexts() -> ArgValueCandidates {
    ArgValueCandidates::new(|| {
        let file = so_far().and_then(|(connection, _)| connection.kubeconfig().ok());
        let contexts = file.into_iter().flat_map(|file| file.contexts);
        contexts
            .map(|context| CompletionCandidate::new(context.name))
            .collect()
    })
}

pub fn namespaces() -> ArgValueCandidates {
    from_cluster(async |client, _| lists::names::<Namespace>(client, None).await.ok())
}

pub fn nodes() -> ArgValueCandidates {
    from_cluster(async |client, _| lists::names::<NodeAllocationState>(client, None).await.ok())
}

pub fn pods() -> ArgValueCandidates {
    from_cluster(async |client, _| {
        lists::names::<Pod>(client, Some(client.default_namespace()))
            .await
            .ok()
    })
}

pub fn claims() -> ArgValueCandidates {
    from_cluster(async |client, matches| {
        let name = matches.subcommand()?.1.get_one::<String>("pod")?;
        let pod = Api::<Pod>::default_namespaced(client.clone())
            .get(name)
            .await
            .ok()?;
        Some(pods::claims(&pod).map(|it| it.name.clone()).collect())
    })
}

pub fn gpus() -> ArgValueCandidates {
    from_cluster(async |client, matches| {
        let node = matches.subcommand()?.1.get_one::<String>("node")?;
        let ledgers = ledgers::read(client, Some(node)).await.ok()?;
        Some(
            ledgers[0]
                .gpus()
                .iter()
                .map(|gpu| gpu.index.to_string())
                .collect(),
        )
    })
}

/// Looks completions up in the cluster. Any error just means that there are none.
fn from_cluster(
    find: impl AsyncFn(&Client, &ArgMatches) -> Option<Vec<String>> + Send + Sync + 'static,
) -> ArgValueCandidates {
    ArgValueCandidates::new(move || {
        let search = async {
            let (connection, matches) = so_far()?;
            find(&connection.client().await.ok()?, &matches).await
        };
        let runtime = tokio::runtime::Runtime::new().ok();
        let names = runtime.and_then(|runtime| {
            runtime.block_on(async { tokio::time::timeout(PATIENCE, search).await.ok()? })
        });
        names
            .into_iter()
            .flatten()
            .map(CompletionCandidate::new)
            .collect()
    })
}
