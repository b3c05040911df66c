//! Renders a daemon's Deployment from a template that admins can replace.

use std::fs;
use std::path::Path;

use aliquot_api::{GpuUuid, MPS_DAEMON_LABEL};
use aliquot_gpu::MpsPlan;
use handlebars::Handlebars;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};

use super::deployments::deployment_name;
use super::dir::DaemonDir;
use super::mounts::{SUPERVISOR, add_volumes};
use crate::args::Args;
use crate::error::Error;

const BUILT_IN: &str = include_str!("../../../../templates/mps-daemon.yaml.hbs");

pub struct Template {
    registry: Handlebars<'static>,
    node: String,
    image: String,
}

impl Template {
    /// Loads the template and tries it, so that a mistake shows before any pod needs a daemon.
    pub fn new(args: &Args) -> Result<Self, Error> {
        let text = match &args.mps_template {
            Some(path) => fs::read_to_string(path).map_err(Error::io("read", path))?,
            None => BUILT_IN.to_owned(),
        };
        let mut registry = Handlebars::new();
        registry.set_strict_mode(true);
        // A JSON string is a YAML string, whatever is in it.
        registry.register_escape_fn(|text| Value::from(text).to_string());
        let text = text.trim_start_matches('\u{feff}');
        registry
            .register_template_string("daemon", text)
            .map_err(invalid)?;
        let template = Self {
            registry,
            node: args.node_name.clone(),
            image: args.image.clone(),
        };
        let plan = MpsPlan::default();
        let dir = DaemonDir(args.run_dir.clone());
        template.render("trial", "cluster", &plan, &dir, "/".as_ref())?;
        Ok(template)
    }

    pub fn render(
        &self,
        id: &str,
        scope: &str,
        plan: &MpsPlan,
        dir: &DaemonDir,
        driver_root: &Path,
    ) -> Result<Deployment, Error> {
        let name = deployment_name(id);
        let gpus: Vec<_> = plan.gpus.keys().map(GpuUuid::as_str).collect();
        let values = json!({
            "id": id,
            "name": name,
            "node": self.node,
            "image": self.image,
            "scope": scope,
            "gpus": gpus.join(","),
            "driverRoot": driver_root,
            "daemonDir": dir.0,
            "shmDir": dir.shm(),
        });
        let yaml = self.registry.render("daemon", &values).map_err(invalid)?;
        let deployment: Value = serde_saphyr::from_str(&yaml).map_err(invalid)?;

        // The plugin finds the Deployment and its pod again by these.
        let pod = &deployment["spec"]["template"];
        for (found, expected, field) in [
            (
                &deployment["metadata"]["name"],
                name.as_str(),
                "metadata.name: {{name}}",
            ),
            (
                &pod["spec"]["nodeName"],
                &self.node,
                "the pod's nodeName: {{node}}",
            ),
            (
                &pod["metadata"]["labels"][MPS_DAEMON_LABEL],
                id,
                "the pod's label aliquot.dev/mps-daemon: {{id}}",
            ),
        ] {
            if found != expected {
                return Err(invalid(format!("it must have {field}")));
            }
        }

        // The API server would drop a misspelt field, and say so only in a warning.
        let mut unknown = None;
        let typed =
            serde_ignored::deserialize(deployment, |field| unknown = Some(field.to_string()));
        if let Some(field) = unknown {
            let field = field.replace(".?", "");
            return Err(invalid(format!("a Deployment has no field {field}")));
        }
        let mut deployment: Deployment = typed.map_err(invalid)?;
        (deployment.spec.template.spec.as_mut())
            .and_then(|pod| add_volumes(pod, dir, driver_root))
            .ok_or_else(|| invalid(format!("a container's command must be {SUPERVISOR}")))?;
        Ok(deployment)
    }
}

fn invalid(error: impl ToString) -> Error {
    Error::Template(error.to_string())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn template(text: &str) -> Result<Template, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        let mut args = Args::parse_from(["", "--node-name=123", "--namespace=n", "--image=i"]);
        args.mps_template = Some(file.path().into());
        Template::new(&args)
    }

    fn render(text: &str, driver_root: &str) -> Value {
        let plan = MpsPlan::default();
        let template = template(text).unwrap();
        let dir = DaemonDir("/run/d".into());
        json!(
            template
                .render("1e3", "cluster", &plan, &dir, driver_root.as_ref())
                .unwrap()
        )
    }

    #[test]
    fn values_stay_text() {
        let root = "/a\"b\nhostIPC: true # {{node}} & \\";
        let deployment = render(&BUILT_IN.replace("{{gpus}}", "{{driverRoot}}"), root);
        let pod = &deployment["spec"]["template"];
        assert_eq!(
            deployment["metadata"]["annotations"]["aliquot.dev/gpus"],
            root
        );
        assert_eq!(pod["spec"]["nodeName"], "123");
        assert_eq!(pod["metadata"]["labels"][MPS_DAEMON_LABEL], "1e3");
    }

    /// The supervisor's command, and the host's path at each of its container's mounts.
    fn wiring(text: &str, driver_root: &str) -> (String, Value) {
        let deployment = render(text, driver_root);
        let pod = &deployment["spec"]["template"]["spec"];
        let all = |list: &Value| list.as_array().cloned().unwrap_or_default();
        let main = &pod["containers"][0];
        let words = [all(&main["command"]), all(&main["args"])].concat();
        let mounts = all(&main["volumeMounts"]).into_iter().map(|mount| {
            let mut volumes = all(&pod["volumes"]).into_iter();
            let volume = volumes.find(|v| v["name"] == mount["name"]).unwrap();
            json!([mount["mountPath"], volume["hostPath"]["path"]])
        });
        let words = Vec::from_iter(words.iter().filter_map(Value::as_str));
        (words.join(" "), mounts.collect())
    }

    #[test]
    fn the_supervisor_finds_the_drivers_root_in_a_volume_of_the_directory_above() {
        for (root, above, own) in [
            ("/run/nvidia/driver", "/run/nvidia", "/driver-root/driver"),
            ("/", "/", "/driver-root/"),
        ] {
            let command = format!("aliquot-mps-supervisor --dir=/mps --driver-root={own}");
            let mounts = json!([["/mps", "/run/d"], ["/driver-root", above]]);
            assert_eq!(wiring(BUILT_IN, root), (command, mounts));
        }
    }

    #[test]
    fn both_forms_of_a_template_for_0_1_0_are_wired_like_the_built_in_one() {
        let old = BUILT_IN.replace(
            "[aliquot-mps-supervisor]",
            "[aliquot-mps-supervisor, --dir=/mps, --driver-root=/driver-root]",
        );
        let with_arguments =
            "        args: [--host-dir, {{daemonDir}}, --host-driver-root, {{driverRoot}} ]";
        let with_volumes = "        volumeMounts:
        - {name: daemon, mountPath: /mps}
        - {name: driver, mountPath: /driver-root, readOnly: true, mountPropagation: HostToContainer}
      volumes:
      - {name: daemon, hostPath: {path: {{daemonDir}} } }
      - {name: driver, hostPath: {path: {{driverRoot}} } }";
        let root = "/run/nvidia/driver";
        for rest in [with_arguments, with_volumes] {
            assert_eq!(wiring(&(old.clone() + rest), root), wiring(BUILT_IN, root));
        }
    }

    #[test]
    fn a_template_saved_on_windows_means_the_same() {
        let windows = format!("\u{feff}{}", BUILT_IN.replace('\n', "\r\n"));
        assert_eq!(render(&windows, "/"), render(BUILT_IN, "/"));
    }

    #[test]
    fn a_mistake_in_the_template_is_found_at_start() {
        for (from, to, named) in [
            ("{{image}}", "{{imgae}}", "imgae"),
            (
                "hostPID:",
                "hostPid:",
                "no field spec.template.spec.hostPid",
            ),
            ("{{node}}", "n", "nodeName"),
            ("[aliquot-mps-supervisor]", "[sh]", "command must be"),
        ] {
            let error = template(&BUILT_IN.replace(from, to)).err().unwrap();
            assert!(error.to_string().contains(named), "{error}");
        }
    }
}
