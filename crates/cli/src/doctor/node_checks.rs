//! Each node's checks: what the API server knows, and then what only its plugin can see.

use std::collections::BTreeMap;

use aliquot_api::{
    Check, ClosedFor, Closure, Cordon, ENABLED_LABEL, Gpu, Inventory, Mig, RESERVED_ANNOTATION,
    Restrictions,
};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::autoscaler_check::gpu_label;
use super::plugin_check::{Spawner, plugin};
use super::validator_check::Validator;
use super::{NodeReport, unreadable};
use crate::installation::Installation;
use crate::ledgers::{self, Ledger};
use crate::lists;
use crate::output::{count, some_of};
use crate::proxy::Proxy;

const UNHANG: &str =
    "see dmesg on the node; if nvidia-smi hangs there too, drain the node and reboot it";

/// Checks every node. It also returns a warning about the nodes that have lost Aliquot's label, if
/// any has. The error is a check that says why no node can be examined.
pub async fn all(
    installation: &Installation,
    proxy: &Proxy,
    only: Option<&str>,
) -> Result<(Vec<NodeReport>, Option<Check>), Check> {
    let client = &installation.client;
    let labelled = lists::named(only).labels(&format!("{ENABLED_LABEL}=true"));
    let (mut nodes, ledgers, plugins) = tokio::try_join!(
        lists::whole::<Node>(client, None, labelled),
        ledgers::list(client, only),
        installation.plugins(only),
    )
    .map_err(|error| unreadable("Nodes", &error))?;
    if nodes.is_empty() {
        let named = only
            .map(|name| format!(" named {name}"))
            .unwrap_or_default();
        let fix = format!(
            "kubectl label node {} {ENABLED_LABEL}=true",
            only.unwrap_or("NODE")
        );
        return Err(Check::failed(
            "Nodes",
            format!("no node{named} has Aliquot's label"),
            fix,
        ));
    }
    nodes.sort_by_key(ResourceExt::name_any);
    let names: Vec<_> = nodes.iter().map(ResourceExt::name_any).collect();

    let questions = names
        .iter()
        .zip(&nodes)
        .map(|(name, node)| (name.as_str(), checks_path(node)));
    let ask = async {
        let token = proxy.token().await?;
        anyhow::Ok(proxy.ask::<Vec<Check>>(&plugins, &token, questions).await)
    };
    let (answers, spawner, validator) = tokio::join!(
        ask,
        Spawner::read(installation),
        Validator::read(client, &nodes)
    );
    let mut ledgers = BTreeMap::from_iter(ledgers.iter().map(|ledger| (ledger.node(), ledger)));
    let reports = nodes.iter().enumerate().map(|(at, node)| {
        let answer = answers.as_ref().and_then(|answers| answers[at].as_ref());
        let name = node.name_any();
        let ledger = ledgers.remove(name.as_str());
        let closure = ledger.and_then(|ledger| ledger.spec.closed.as_ref());
        let mut checks = vec![
            settings(node, closure),
            plugin(node, &plugins, &spawner, answer.err()),
        ];
        checks.extend(validator.check(node));
        checks.extend(gpu_label(node));
        // During an upgrade, the other checks would only find that the driver is missing.
        if closure.is_some_and(|closure| closure.reason == ClosedFor::DriverUpgrade) {
            return NodeReport { name, checks };
        }
        let Restrictions { cordon, .. } = Restrictions::of(node.annotations()).unwrap_or_default();
        checks.extend(ledger.into_iter().flat_map(|it| inventory(it, &cordon)));
        if ledger.is_none() {
            checks.push(Check::failed(
                "Driver",
                "the node has no ledger",
                "get the controller running, which makes it",
            ));
        }
        checks.extend(answer.into_iter().flatten().cloned());
        NodeReport { name, checks }
    });
    Ok((reports.collect(), unlabelled(ledgers.into_keys())))
}

fn unlabelled<'a>(nodes: impl Iterator<Item = &'a str>) -> Option<Check> {
    let nodes = Vec::from_iter(nodes.map(String::from));
    let detail = format!("no longer labelled, so not checked: {}", some_of(&nodes));
    let fix = format!("to serve one again, kubectl label node NODE {ENABLED_LABEL}=true");
    (!nodes.is_empty()).then(|| Check::warning("Nodes", detail, fix))
}

fn checks_path(node: &Node) -> String {
    let info = node
        .status
        .as_ref()
        .and_then(|status| status.node_info.as_ref());
    let runtime = info.and_then(|info| info.container_runtime_version.split_once("://"));
    let (name, version) = runtime.unwrap_or(("unknown", "0"));
    // The node reports these values itself, so they are sanitised: it must not choose a path that is
    // fetched with an admin's rights.
    let plain = |text: &str| text.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let major = version
        .trim_start_matches('v')
        .split('.')
        .next()
        .and_then(|major| major.parse().ok());
    format!("{}/{}/{}", Check::PATH, plain(name), major.unwrap_or(0_u32))
}

fn settings(node: &Node, closure: Option<&Closure>) -> Check {
    const NAME: &str = "Node";
    let status = node.status.as_ref();
    let mut conditions = status
        .into_iter()
        .flat_map(|status| status.conditions.iter().flatten());
    if !conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True") {
        return Check::failed(
            NAME,
            "it is not ready",
            "see kubectl describe node, and the kubelet's log",
        );
    }
    if let Err(error) = Restrictions::of(node.annotations()) {
        let fix = "correct the annotation or remove it; until then the node takes no new claims";
        return Check::failed(NAME, error.to_string(), fix);
    }
    let is_cordoned = node.spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true);
    match closure {
        None if is_cordoned => Check::warning(
            NAME,
            "it is cordoned, so its GPUs take no new pods",
            "once its maintenance is over, kubectl uncordon NODE",
        ),
        None => Check::passed(NAME, "ready, and no other system has its GPUs"),
        Some(Closure { reason, cause, fix }) => {
            let detail = format!("it takes no new claims, because {cause}");
            match reason {
                ClosedFor::DriverUpgrade | ClosedFor::ScaleDown => {
                    Check::warning(NAME, detail, fix)
                }
                _ => Check::failed(NAME, detail, fix),
            }
        }
    }
}

/// What the plugin has reported of the driver and the GPUs.
pub fn inventory(ledger: &Ledger, cordon: &Cordon) -> Vec<Check> {
    let inventory = &ledger.status.inventory;
    let install = "install and load NVIDIA's driver, and set the chart's driverRoot to where it is";
    let Some(driver) = &inventory.driver else {
        return vec![match &inventory.problem {
            Some(problem) if problem == Inventory::HANGS => {
                Check::failed("Driver", problem, UNHANG)
            }
            Some(problem) => Check::failed("Driver", problem, install),
            None => Check::failed(
                "Driver",
                "the plugin has not reported",
                "get the plugin running",
            ),
        }];
    };
    let mut checks = vec![
        match &inventory.problem {
            Some(problem) if inventory.gpus.is_empty() => Check::failed("Driver", problem, install),
            Some(problem) => Check::warning(
                "Driver",
                problem,
                "put that right; the plugin notices by itself",
            ),
            None => Check::passed(
                "Driver",
                format!("{}, CUDA {}", driver.version, driver.cuda_version),
            ),
        },
        match driver.mps {
            true => Check::passed("MPS", "its programs are installed"),
            false => Check::warning(
                "MPS",
                "it is not available, so the node takes no MPS claims",
                "install the driver's nvidia-cuda-mps-control and nvidia-cuda-mps-server",
            ),
        },
    ];
    checks.extend(inventory.gpus.iter().filter_map(|gpu| {
        Some(Check::failed(
            "MPS daemons",
            format!("GPU {}: {}", gpu.index, gpu.mps_failure.as_ref()?),
            "see the daemon's pod in Aliquot's namespace; the plugin keeps trying, and deleting that pod starts it afresh",
        ))
    }));
    let mut faults: Vec<_> = inventory.gpus.iter().filter_map(gpu_fault).collect();
    if faults.is_empty() {
        faults.push(match inventory.gpus.len() {
            0 => Check::failed(
                "GPUs",
                "the driver finds none",
                "see nvidia-smi and dmesg on the node",
            ),
            gpus => Check::passed("GPUs", format!("{}, healthy", count(gpus, "GPU"))),
        });
    }
    checks.extend(faults);
    let cordoned = inventory.gpus.iter().filter(|gpu| cordon.covers(gpu));
    let cordoned = Vec::from_iter(cordoned.map(|gpu| gpu.index.to_string())).join(" ");
    if !cordoned.is_empty() {
        checks.push(Check::warning(
            "GPUs",
            format!("cordoned, and so closed to new claims: GPU {cordoned}"),
            format!("when ready, kubectl aliquot uncordon NODE {cordoned}"),
        ));
    }
    checks.extend(inventory.gpus.iter().flat_map(gpu_limits));
    checks
}

fn gpu_fault(gpu: &Gpu) -> Option<Check> {
    let index = gpu.index;
    let warning =
        |fault: &str, fix: &str| Check::warning("GPUs", format!("GPU {index}: {fault}"), fix);
    match gpu.unhealthy.as_deref() {
        Some(Inventory::HANGS) => Some(warning(Inventory::HANGS, UNHANG)),
        Some(fault) if fault.starts_with(Gpu::NO_FABRIC) => Some(warning(
            fault,
            "start nvidia-fabricmanager on the node, in the driver's version, and see its log",
        )),
        Some(fault) => Some(warning(
            fault,
            "stop its pods and reset it, or reboot; if the fault returns, replace it",
        )),
        None => gpu.used_from_outside.then(|| {
            let fix = format!(
                "find the process with nvidia-smi on the node, and stop it; or reserve enough \
                 memory for it: kubectl annotate node NODE --overwrite {RESERVED_ANNOTATION}={index}=2Gi"
            );
            warning("a process that has no claim runs on it", &fix)
        }),
    }
}

/// Checks for the strategies that this GPU cannot serve, although its model normally can.
fn gpu_limits(gpu: &Gpu) -> impl Iterator<Item = Check> {
    let index = gpu.index;
    let no_mig = gpu.mig.as_ref().and_then(|mig| mig.refusal.as_ref());
    let no_mig = no_mig.map(|why| {
        let detail = format!("no instance can be made on GPU {index}: {why}");
        let fix =
            "stop what holds the GPU; if it is DCGM, only until the node's event MIGAvailable";
        match why == Mig::VGPU || gpu.reserved_memory.is_some() {
            true => Check::passed("MIG", detail),
            false => Check::warning("MIG", detail, fix),
        }
    });
    let no_mps = gpu.no_mps.as_ref().map(|why| {
        let detail = format!("GPU {index} takes no MPS claims: {why}");
        Check::warning("MPS", detail, "share it by time-slicing")
    });
    let no_interval = gpu.no_interval.as_ref().map(|why| {
        let detail = format!("GPU {index} takes no claims that set an interval: {why}");
        Check::warning(
            "GPUs",
            detail,
            "leave the interval out of claims that need this GPU",
        )
    });
    [no_mig, no_mps, no_interval].into_iter().flatten()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn fixes(field: &str, value: Value) -> String {
        let mut gpu = json!({"uuid": "GPU-0", "index": 3, "productName": "", "brand": "",
            "architecture": "", "cudaComputeCapability": "9.0", "pciBusId": "",
            "memory": "1Gi", "bookableMemory": "1Gi"});
        gpu[field] = value;
        let gpu: Gpu = serde_json::from_value(gpu).unwrap();
        let checks = gpu_fault(&gpu).into_iter().chain(gpu_limits(&gpu));
        checks.filter_map(|check| check.fix).collect()
    }

    #[test]
    fn each_trouble_of_a_gpu_has_its_own_cure() {
        assert!(fixes("unhealthy", json!(Gpu::NO_FABRIC)).contains("fabricmanager"));
        assert!(fixes("usedFromOutside", json!(true)).contains("reserved-memory=3=2Gi"));
        let refusing = |why| fixes("mig", json!({"mode": "Off", "refusal": why}));
        assert!(refusing("it is in use").contains("DCGM"));
        assert_eq!(refusing(Mig::VGPU), "");
    }
}
