//! A Prometheus on loopback, set up from the chart's PodMonitor as the Prometheus Operator would
//! do it. Pods cannot be reached from the host, so their ports are forwarded, byte for byte.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use aliquot_e2e::{Pod, SYSTEM_NAMESPACE, Undo, eventually, kubectl, output_of, yaml};
use kube::ResourceExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::helm::CHART;

const PROMTOOL: &str = "debian/promtool/usr/bin/promtool";

pub struct Prometheus {
    server: Server,
    _proxy: Server,
    _forwards: Vec<Server>,
    _secret: Undo<'static>,
    pods: Vec<Pod>,
    directory: TempDir,
}

impl Prometheus {
    /// Scrapes `pods`, and a stand-in for another exporter that serves `other`.
    pub fn scraping(pods: &[Pod], other: &str) -> Self {
        let directory = TempDir::new().unwrap();
        let file = |name| directory.path().join(name);
        fs::write(file("other"), other).unwrap();
        let mut proxy = Command::new("kubectl");
        proxy.args(["proxy", "--port=0", "--www-prefix=/files/", "--www=."]);
        let proxy = Server::start(proxy, &file("proxy.log"), "Starting to serve on ");

        let monitor = chart_object("podMonitor")["spec"].take();
        let endpoint = &monitor["podMetricsEndpoints"][0];
        let (forwards, targets): (Vec<_>, Vec<_>) = (pods.iter())
            .map(|pod| discover(&monitor, pod, directory.path()))
            .unzip();
        let (token, secret) = credentials(endpoint, &file("secret.json"));
        let relabelings = list(&endpoint["relabelings"]).map(|rule| {
            json!({
                "source_labels": rule["sourceLabels"],
                "target_label": rule["targetLabel"],
                "replacement": rule["replacement"].as_str().unwrap_or("$1"),
            })
        });
        let config = json!({
            "global": {"scrape_interval": "2s"},
            "scrape_configs": [{
                "job_name": "pods",
                "scheme": endpoint["scheme"],
                "metrics_path": endpoint["path"],
                "tls_config": {"insecure_skip_verify": endpoint["tlsConfig"]["insecureSkipVerify"]},
                "authorization": {"credentials": token},
                "honor_labels": endpoint["honorLabels"] == true,
                "relabel_configs": Vec::from_iter(relabelings),
                "static_configs": targets,
            }, {
                "job_name": "other",
                "metrics_path": "/files/other",
                "static_configs": [{"targets": [proxy.address]}],
            }],
        });
        fs::write(file("prometheus.yml"), config.to_string()).unwrap();
        let mut server = tool("debian/prometheus/usr/bin/prometheus");
        server.args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            "--web.listen-address=127.0.0.1:0",
        ]);
        let log = file("prometheus.log");
        let server = Server::start(server, &log, "\"Listening on\" address=");
        after(&log, "Server is ready");
        Self {
            server,
            _proxy: proxy,
            _forwards: forwards,
            _secret: secret,
            pods: pods.into(),
            directory,
        }
    }

    /// The values of an instant query, which must be valid.
    #[track_caller]
    pub fn query(&self, query: &str) -> Vec<f64> {
        let url = format!("http://{}", self.server.address);
        let output = run(tool(PROMTOOL).args(["query", "instant", "-o", "json", &url, query]));
        let samples: Value = serde_json::from_str(&output).unwrap();
        let value = |sample: &Value| sample["value"][1].as_str().unwrap().parse().unwrap();
        list(&samples).map(value).collect()
    }

    /// Holds what each pod serves to Prometheus's rules for names and types.
    pub fn lint_targets(&self) {
        let file = self.directory.path().join("metrics");
        for pod in &self.pods {
            // The linter reads the older format, in which a counter's comments have its `_total`.
            let served = pod.http_get("/metrics");
            let counters = served
                .lines()
                .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
            let text = counters.fold(served.clone(), |text, name| {
                text.replace(&format!(" {name} "), &format!(" {name}_total "))
            });
            fs::write(&file, text).unwrap();
            run(tool(PROMTOOL)
                .args(["check", "metrics"])
                .stdin(File::open(&file).unwrap()));
        }
    }
}

/// Creates the Secret that comes with the monitor, and reads the key that the endpoint names.
fn credentials(endpoint: &Value, file: &Path) -> (String, Undo<'static>) {
    fs::write(file, chart_objects("podMonitor")[0].to_string()).unwrap();
    let created = kubectl(&["create", "-o=name", "-f", file.to_str().unwrap()]);
    let undo =
        Undo::new(move || drop(kubectl(&["delete", "-n", SYSTEM_NAMESPACE, created.trim()])));
    let [name, key] = ["name", "key"].map(|field| {
        endpoint["authorization"]["credentials"][field]
            .as_str()
            .unwrap()
    });
    let decode = format!("-o=go-template={{{{with .data}}}}{{{{base64decode .{key}}}}}{{{{end}}}}");
    let token = eventually("Kubernetes to fill the Secret in", || {
        let token = kubectl(&["get", "-n", SYSTEM_NAMESPACE, "secret", name, &decode]);
        (!token.is_empty()).then_some(token)
    });
    (token, undo)
}

/// Checks that the monitor selects the pod. Returns what forwards its port, and its target with
/// the labels that discovery and the operator give it.
fn discover(monitor: &Value, pod: &Pod, logs: &Path) -> (Server, Value) {
    let pod = pod.get();
    let (name, labels) = (pod.name_any(), pod.labels());
    for rule in list(&monitor["selector"]["matchExpressions"]) {
        let own = &labels[rule["key"].as_str().unwrap()];
        assert!(rule["operator"] == "In" && list(&rule["values"]).any(|value| value == own));
    }
    let spec = json!(pod.spec);
    let mut ports = list(&spec["containers"]).flat_map(|container| list(&container["ports"]));
    let port = ports.find(|port| port["name"] == monitor["podMetricsEndpoints"][0]["port"]);
    let port = &port.expect("the pod has the monitor's port")["containerPort"];
    let mut forward = Command::new("kubectl");
    forward.args([
        "port-forward",
        "--address=127.0.0.1",
        "-n",
        SYSTEM_NAMESPACE,
        &name,
        &format!(":{port}"),
    ]);
    let forward = Server::start(forward, &logs.join(&name), "Forwarding from ");
    let address = forward.address.split(' ').next().unwrap().to_owned();
    let labels = json!({
        "__meta_kubernetes_pod_node_name": spec["nodeName"],
        "__meta_kubernetes_pod_label_app_kubernetes_io_component": labels["app.kubernetes.io/component"],
        "namespace": SYSTEM_NAMESPACE,
        "pod": name,
    });
    (forward, json!({"targets": [address], "labels": labels}))
}

/// What the chart adds when one part of `monitoring` is turned on.
fn chart_objects(part: &str) -> Vec<Value> {
    let set = format!("--set=monitoring.{part}.enabled=true");
    let only = "--show-only=templates/monitoring.yaml";
    let text = run(tool("bin/helm").args(["template", CHART, "-n", SYSTEM_NAMESPACE, only, &set]));
    text.split("\n---\n").map(yaml).collect()
}

/// The last of those, which the others serve.
pub fn chart_object(part: &str) -> Value {
    chart_objects(part).pop().unwrap()
}

/// Empty for anything that is not a list.
pub fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn tool(path: &str) -> Command {
    let cache = env::var_os("CACHE_DIR").expect("CACHE_DIR is set, as `make e2e` does");
    Command::new(PathBuf::from(cache).join("tools").join(path))
}

#[track_caller]
fn run(command: &mut Command) -> String {
    output_of(command).unwrap_or_else(|failure| panic!("{failure}"))
}

/// Waits for a line with `text` in a log, and returns the rest of that line.
fn after(log: &Path, text: &str) -> String {
    eventually(&format!("{text:?} in {}", log.display()), || {
        let log = fs::read_to_string(log).ok()?;
        Some(log.split_once(text)?.1.split_once('\n')?.0.to_owned())
    })
}

/// A child that is killed on drop.
struct Server {
    child: Child,
    address: String,
}

impl Server {
    /// Runs it in its log's directory. It prints its address after `announcement`.
    fn start(mut command: Command, log: &Path, announcement: &str) -> Self {
        let output = File::create(log).unwrap();
        command.current_dir(log.parent().unwrap());
        command.stdout(output.try_clone().unwrap()).stderr(output);
        let mut server = Self {
            child: command.spawn().unwrap(),
            address: String::new(),
        };
        server.address = after(log, announcement);
        server
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill().and(self.child.wait());
    }
}
