//! The checks of `kubectl aliquot doctor` that can be made only on the node.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aliquot_api::Check;
use aliquot_gpu::Root;
use axum::routing::get;
use axum::{Json, Router, extract};

use crate::args::Args;
use crate::http::probes::Probes;
use crate::http::runtime::{Runtime, matching, read_toml};
use crate::system::calls::blocking;

const CDI: &str = "CDI";
const DEFAULT_RUNTIME: &str = "Default runtime";

/// The setting of NVIDIA's toolkit by which an image can ask for GPUs. It is on unless it is set.
const HONOURS_VARIABLE: &str = "accept-nvidia-visible-devices-envvar-when-unprivileged";
const TOOLKIT_FILE: &str = "nvidia-container-runtime/config.toml";

/// CRI-O runs these for every container, whichever runtime is the default.
const NVIDIA_HOOKS: [&str; 3] = [
    "/usr/share/containers/oci/hooks.d/*nvidia*.json",
    "/etc/containers/oci/hooks.d/*nvidia*.json",
    "/run/containers/oci/hooks.d/*nvidia*.json",
];

/// Serves [`Check::PATH`]. The host's files are read anew each time.
pub fn routes(args: &Args, probes: Probes) -> Router {
    let (host, cdi_dir) = (Root::new(&args.host_root, "/"), args.cdi_dir.clone());
    let check = async move |extract::Path((runtime, major)): extract::Path<(String, u32)>| {
        let of_runtime = blocking(move || of_runtime(&host, &cdi_dir, &runtime, major));
        Json([vec![readiness(&probes).await], of_runtime.await].concat())
    };
    Router::new().route(
        &format!("{}/{{runtime}}/{{major}}", Check::PATH),
        get(check),
    )
}

/// Gives the reason why the plugin is not ready, which the kubelet's event leaves out.
async fn readiness(probes: &Probes) -> Check {
    const NAME: &str = "Registration";
    if let Err(reason) = probes.registration.check() {
        let fix = "set the chart's kubeletPlugin.kubeletRoot to the kubelet's --root-dir, and see the kubelet's log";
        return Check::failed(NAME, reason, fix);
    }
    match probes.check_ready().await {
        Ok(()) => Check::passed(NAME, "the kubelet has registered the plugin"),
        Err(reason) => Check::failed("Readiness", reason, "see the plugin's log"),
    }
}

fn of_runtime(host: &Root, cdi_dir: &Path, name: &str, major_version: u32) -> Vec<Check> {
    let by_hand =
        "see for yourself that it has CDI on, and that its default runtime is not NVIDIA's";
    let (runtime, hooks) = match name {
        "containerd" => (Runtime::containerd(host, major_version), &[][..]),
        "cri-o" => (Runtime::cri_o(host), &NVIDIA_HOOKS[..]),
        _ => {
            return vec![Check::warning(
                CDI,
                format!("the runtime {name} is not known"),
                by_hand,
            )];
        }
    };
    let mut hooks = hooks
        .iter()
        .flat_map(|pattern| matching(host, Path::new(pattern)));
    let checks = runtime.and_then(|runtime| {
        Ok(vec![
            cdi(host, cdi_dir, &runtime),
            default_runtime(host, &runtime, hooks.next())?,
        ])
    });
    checks.unwrap_or_else(|error| {
        vec![Check::failed(
            CDI,
            format!("{error:#}"),
            "correct the file, or the runtime will not start again",
        )]
    })
}

fn cdi(host: &Root, cdi_dir: &Path, runtime: &Runtime) -> Check {
    let file = runtime.file;
    if !runtime.cdi {
        let fix = "set enable_cdi = true in the CRI plugin's section, and restart containerd. \
                   Before 2.0, set it in the last imported file that has that section";
        return Check::failed(
            CDI,
            format!("{file} leaves it off, so containers get no GPU"),
            fix,
        );
    }
    // Inodes are compared, because the plugin is not told where its mount is on the host.
    let identity = |dir: &Path| fs::metadata(dir).ok().map(|dir| (dir.dev(), dir.ino()));
    let mut dirs = runtime
        .cdi_dirs
        .iter()
        .filter_map(|dir| identity(host.resolve(dir)?.local()));
    match dirs.any(|dir| Some(dir) == identity(cdi_dir)) {
        true => Check::passed(CDI, format!("on, going by {file}")),
        false => Check::failed(
            CDI,
            format!(
                "the runtime reads specs only from {}",
                runtime.cdi_dirs.join(" and ")
            ),
            "set the chart's kubeletPlugin.cdiDir to one of those",
        ),
    }
}

fn default_runtime(host: &Root, runtime: &Runtime, hook: Option<PathBuf>) -> anyhow::Result<Check> {
    let program = Path::new(&runtime.default_program);
    let (culprit, remedy) = match hook {
        _ if runtime.default_program.contains("nvidia") => (
            program.into(),
            format!(
                "make runc or crun the default in {} or its imports",
                runtime.file
            ),
        ),
        Some(hook) => (hook, "remove that hook".into()),
        None => {
            return Ok(Check::passed(
                DEFAULT_RUNTIME,
                format!("{}, which adds no GPUs", program.display()),
            ));
        }
    };
    // The GPU Operator keeps the toolkit's settings beside its programs.
    let beside = program.with_file_name(".config").join(TOOLKIT_FILE);
    let file = host
        .resolve(&beside)
        .map_or_else(|| Path::new("/etc").join(TOOLKIT_FILE), |_| beside);
    let culprit = culprit.display();
    Ok(match read_toml(host, &file)?[HONOURS_VARIABLE] == false {
        true => Check::passed(
            DEFAULT_RUNTIME,
            format!("{culprit}, which ignores NVIDIA_VISIBLE_DEVICES"),
        ),
        false => Check::failed(
            DEFAULT_RUNTIME,
            format!(
                "{culprit} hands every GPU to a pod without a claim, if its image sets NVIDIA_VISIBLE_DEVICES=all as CUDA's do"
            ),
            format!(
                "{remedy}, or set {HONOURS_VARIABLE} = false in {}",
                file.display()
            ),
        ),
    })
}

#[cfg(test)]
mod tests {
    use aliquot_api::Outcome::{self, Failed, Passed};

    use super::*;

    const MAIN: &str = "etc/containerd/config.toml";
    const V2: &str = "plugins.\"io.containerd.grpc.v1.cri\"";
    const V3: &str = "plugins.'io.containerd.cri.v1.runtime'";

    fn checks(runtime: &str, major: u32, files: &[(&str, &str)]) -> Vec<Check> {
        let host = tempfile::tempdir().unwrap();
        for (path, text) in [&[("run/cdi/spec.json", ""), ("var/empty", "")], files].concat() {
            let path = host.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        std::os::unix::fs::symlink("/run", host.path().join("var/run")).unwrap();
        of_runtime(
            &Root::new(host.path(), "/"),
            &host.path().join("run/cdi"),
            runtime,
            major,
        )
    }

    /// The outcomes of the checks of CDI and of the default runtime.
    fn outcomes(runtime: &str, major: u32, files: &[(&str, &str)]) -> Vec<Outcome> {
        checks(runtime, major, files)
            .iter()
            .map(|check| check.outcome)
            .collect()
    }

    #[test]
    fn cdi_is_on_by_default_only_from_containerd_2() {
        assert_eq!(outcomes("containerd", 1, &[]), [Failed, Passed]);
        assert_eq!(outcomes("containerd", 2, &[]), [Passed, Passed]);
        let off = format!("[{V3}]\nenable_cdi = false");
        assert_eq!(outcomes("containerd", 2, &[(MAIN, &off)]), [Failed, Passed]);
        let on = format!("\u{feff}[{V2}]\r\nenable_cdi = true\r\n");
        assert_eq!(outcomes("containerd", 1, &[(MAIN, &on)]), [Passed, Passed]);
    }

    #[test]
    fn an_import_replaces_the_section_before_containerd_2_and_adds_to_it_since() {
        let main = format!(
            "imports = ['conf.d/*.toml']\n[{V2}]\nenable_cdi = true\ncontainerd.default_runtime_name = 'nvidia'"
        );
        let import =
            format!("imports = ['../config.toml']\n[{V2}.registry]\nconfig_path = '/certs'");
        let files = [
            (MAIN, main.as_str()),
            ("etc/containerd/conf.d/registry.toml", &import),
        ];
        assert_eq!(outcomes("containerd", 1, &files), [Failed, Passed]);
        assert_eq!(outcomes("containerd", 2, &files), [Passed, Failed]);
    }

    #[test]
    fn the_runtime_must_read_the_directory_that_the_plugin_writes() {
        let main = format!("[{V3}]\ncdi_spec_dirs = ['/etc/cdi']");
        let checks = checks(
            "containerd",
            2,
            &[(MAIN, &main), ("etc/cdi/other.json", "")],
        );
        assert_eq!(
            checks[0].detail,
            "the runtime reads specs only from /etc/cdi"
        );
    }

    #[test]
    fn nvidias_runtime_may_be_the_default_if_it_ignores_the_variable() {
        let main = format!(
            "[{V3}.containerd]\ndefault_runtime_name = 'gpu'\n\
             runtimes.gpu.options.BinaryName = '/toolkit/nvidia-container-runtime'"
        );
        let ignores = format!("{HONOURS_VARIABLE} = false");
        let own = "toolkit/.config/nvidia-container-runtime/config.toml";
        let system = "etc/nvidia-container-runtime/config.toml";
        let with = |files: &[(&str, &str)]| {
            outcomes("containerd", 2, &[&[(MAIN, main.as_str())], files].concat())[1]
        };
        assert_eq!(with(&[]), Failed);
        assert_eq!(with(&[(own, &ignores)]), Passed);
        assert_eq!(with(&[(system, &ignores)]), Passed);
        assert_eq!(with(&[(system, &ignores), (own, "")]), Failed);
    }

    #[test]
    fn cri_o_takes_its_drop_ins_in_order_and_runs_hooks() {
        let nvidia = (
            "etc/crio/crio.conf.d/10-gpu",
            "crio.runtime.default_runtime = 'nvidia'",
        );
        let crun = (
            "etc/crio/crio.conf.d/99-site",
            "crio.runtime.default_runtime = 'crun'",
        );
        let hook = (
            "usr/share/containers/oci/hooks.d/oci-nvidia-hook.json",
            "{}",
        );
        assert_eq!(outcomes("cri-o", 1, &[nvidia]), [Passed, Failed]);
        assert_eq!(outcomes("cri-o", 1, &[nvidia, crun]), [Passed, Passed]);
        assert_eq!(outcomes("cri-o", 1, &[crun, hook]), [Passed, Failed]);
    }

    #[test]
    fn a_broken_file_is_named_but_not_quoted() {
        let detail = checks("containerd", 2, &[(MAIN, "password = hunter2")])
            .remove(0)
            .detail;
        assert!(
            detail.contains(MAIN) && !detail.contains("hunter2"),
            "{detail}"
        );
    }
}
