//! Why a node is closed while its driver is replaced, or while an autoscaler removes it.

use aliquot_api::{ClosedFor, Closure, Upgrade, removing_autoscaler};

use crate::model::Node;

/// The plugin goes on vacating between the driver pod's tries, when the node has no mark.
pub fn upgrade(node: &Node, is_vacating: bool) -> Option<Closure> {
    const REPLACING: (&str, &str) = (
        "is replacing the NVIDIA driver",
        "the log of the node's driver pod, and the events of the pods that still have claims there",
    );
    let (cause, evidence) = match node.upgrade {
        _ if is_vacating => REPLACING,
        None => return None,
        Some(Upgrade::Waiting | Upgrade::Unloading) => REPLACING,
        Some(Upgrade::Restarting | Upgrade::Starting) => (
            "is starting the NVIDIA driver's pod",
            "the log of the node's driver pod",
        ),
        Some(Upgrade::Validating) => (
            "is validating the NVIDIA driver",
            "kubectl aliquot doctor, and the log of the node's validator pod",
        ),
    };
    Some(Closure {
        reason: ClosedFor::DriverUpgrade,
        cause: format!("the GPU Operator {cause}"),
        fix: format!("wait; if it lasts, see {evidence}"),
    })
}

/// No annotation stops a removal that has begun, and a pod may tolerate its taint.
pub fn scale_down(node: &Node) -> Option<Closure> {
    Some(Closure {
        reason: ClosedFor::ScaleDown,
        cause: format!("{} is removing it", removing_autoscaler(&node.taints)?),
        fix: "wait; if it lasts, see the node's events, and the autoscaler's log".into(),
    })
}
