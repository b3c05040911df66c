//! Times pods from their creation to their container's first output, and from their deletion on.
//!
//! A start ends at the runtime's timestamp on the first log line, so the node must share this
//! machine's clock, as those of the local cluster and of kind do.

use std::thread;
use std::time::{Duration, Instant};

use aliquot_e2e::{Namespace, Node, Pod};
use k8s_openapi::jiff::Timestamp;

use crate::times::{PATIENCE, Times, promptly};

/// The kubelet and the runtime tidy up after a pod has left the API, and announce no end to that.
const QUIET: Duration = Duration::from_secs(1);

/// How a pod asks for a GPU. In the text, SIZE is a percentage.
#[derive(Clone, Copy)]
pub enum Ask {
    Nothing,
    /// The `GpuConfig` of a template.
    Claim(&'static str),
    Limits(&'static str),
}

/// What has been measured of one kind of pod. Of several at once, the last counts.
#[derive(Default)]
pub struct Lives {
    /// The pods mount no service account token, and so the kubelet waits for no volume.
    pub has_no_volume: bool,
    pub start: Times,
    pub failed_prepares: usize,
    /// From the deletion until the pods have left the API.
    pub gone: Times,
    /// And until their grants have left the ledger.
    pub free: Times,
    /// And until the node is as it was found. Only if it has no other claim.
    pub as_found: Times,
}

impl Lives {
    /// Starts a pod of each size at once, and then deletes them.
    pub fn add(&mut self, node: &Node, namespace: &Namespace<'_>, ask: Ask, sizes: &[u8]) {
        let (others, daemons) = (node.grants().len(), node.daemons());
        let pods = self.start(namespace, ask, sizes);
        let claims = node.grants().len() - others;
        match ask {
            Ask::Nothing => assert_eq!(claims, 0),
            Ask::Claim(text) | Ask::Limits(text) => {
                assert_eq!(claims, pods.len());
                assert_eq!(pods[0].probe()[0].mps, text.contains("MPS"));
            }
        }

        assert!(
            others == 0 || node.daemons() == daemons,
            "a pod has not joined the daemon"
        );

        let deleted = Instant::now();
        pods.iter().for_each(Pod::ask_to_end);
        pods.into_iter().for_each(Pod::delete);
        self.gone.add(deleted.elapsed());
        promptly("the grants to go", || node.grants().len() == others);
        self.free.add(deleted.elapsed());
        if others == 0 {
            node.wait_until_as_found();
            self.as_found.add(deleted.elapsed());
        }
    }

    fn start(&mut self, namespace: &Namespace<'_>, ask: Ask, sizes: &[u8]) -> Vec<Pod> {
        let batch = uuid::Uuid::new_v4().simple().to_string();
        let pods = sizes.iter().enumerate().map(|(n, size)| {
            let pod = namespace.pod(&format!("pod-{}-{n}", &batch[..8]));
            let pod = pod.spec(&format!(
                "automountServiceAccountToken: {}",
                !self.has_no_volume
            ));
            let sized = |text: &str| text.replace("SIZE", &size.to_string());
            match ask {
                Ask::Nothing => pod,
                Ask::Claim(config) => pod.gpu(sized(config).as_str()),
                Ask::Limits(limits) => {
                    pod.main(&format!("resources: {{limits: {}}}", sized(limits)))
                }
            }
        });
        let pods = Vec::from_iter(pods);
        thread::sleep(QUIET);
        let created = Timestamp::now();
        let pods: Vec<_> = thread::scope(|scope| {
            let threads = Vec::from_iter(pods.into_iter().map(|pod| scope.spawn(|| pod.create())));
            let pods = threads.into_iter().map(|thread| thread.join());
            pods.map(|pod| pod.expect("the pod is created")).collect()
        });
        for pod in &pods {
            pod.wait_until_running_for(PATIENCE);
        }
        let last = pods.iter().map(first_output).max().expect("there is a pod");
        self.start.add(last.duration_since(created).unsigned_abs());
        self.failed_prepares += pods.iter().flat_map(Pod::failed_prepares).count();
        pods
    }
}

fn first_output(pod: &Pod) -> Timestamp {
    let line = pod.first_line();
    let stamp = line.split(' ').next().and_then(|stamp| stamp.parse().ok());
    stamp.expect("a log line starts with its time")
}
