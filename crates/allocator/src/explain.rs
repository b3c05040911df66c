//! Why a pod fits nowhere, and what would fit.

use std::collections::BTreeMap;
use std::fmt;

use aliquot_api::{Bytes, Memory, Share};

use crate::fit::{Fitting, Misfit};
use crate::{Node, Want};

/// The reason that no node can take a pod. Its message names no node and no other claim.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoFit {
    #[error("no node that the pod may run on offers a GPU")]
    NoGpus,
    #[error("{want}, which no node has free. {survey}")]
    Request { want: String, survey: Survey },
    #[error(
        "each of the pod's {0} requests fits alone, but no node has room for all of them \
         (no container may hold two shares of one GPU)"
    )]
    Together(usize),
    #[error(
        "{0}, and no node has such GPUs that also meet defaultPerDevicePinnedMemoryLimit \
         and can be under one MPS daemon"
    )]
    GpuSet(String),
}

impl NoFit {
    pub(crate) fn new<'a>(
        nodes: impl Iterator<Item = &'a Node> + Clone,
        wants: &[Fitting<'_>],
    ) -> Self {
        if nodes.clone().all(|node| node.gpus.is_empty()) {
            return Self::NoGpus;
        }
        for fitting in wants {
            let survey = Survey::new(nodes.clone(), fitting);
            if survey.most_on_a_node < fitting.want.count {
                let want = fitting.want.to_string();
                return Self::Request { want, survey };
            }
        }
        match wants {
            [only] => Self::GpuSet(only.want.to_string()),
            _ => Self::Together(wants.len()),
        }
    }
}

/// How every GPU stands towards one request.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Survey {
    misfits: BTreeMap<Misfit, usize>,
    most_on_a_node: usize,
    /// The most memory that the request could get, and the compute that is free beside it.
    largest_share: Option<(Bytes, u32)>,
}

impl Survey {
    fn new<'a>(nodes: impl Iterator<Item = &'a Node>, fitting: &Fitting<'_>) -> Self {
        let smallest = smallest_share(fitting.want);
        let smallest = Fitting::new(&smallest);
        let mut survey = Self::default();
        for node in nodes {
            let driver = node.driver.as_ref();
            let mut fitting_here = 0;
            for (gpu, load) in node.gpus.iter().zip(&node.loads) {
                match fitting.fits(driver, gpu, load) {
                    Ok(()) => fitting_here += 1,
                    Err(misfit) => *survey.misfits.entry(misfit).or_default() += 1,
                }
                if smallest.fits(driver, gpu, load).is_ok() {
                    let room = (load.free_memory(gpu), load.free_compute());
                    survey.largest_share = survey.largest_share.max(Some(room));
                }
            }
            survey.most_on_a_node = survey.most_on_a_node.max(fitting_here);
        }
        survey
    }
}

/// The least that a request could be cut down to, while it shares in the same way.
fn smallest_share(want: &Want) -> Want {
    let mut want = want.clone();
    want.demand.share = Some(Share {
        memory: Memory::Size(Bytes::mib(1)),
        compute: None,
    });
    if let aliquot_api::Strategy::Mps(settings) = &mut want.demand.strategy {
        settings.memory_limit = None;
    }
    want
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self
            .misfits
            .iter()
            .map(|(misfit, n)| format!("{n} {misfit}"));
        let counts = counts.collect::<Vec<_>>().join(", ");
        if !counts.is_empty() {
            write!(f, "GPUs ruled out: {counts}. ")?;
        }
        match (self.most_on_a_node, self.largest_share) {
            (0, None) => f.write_str("Nothing would fit until another claim lets go"),
            (0, Some((memory, compute))) => write!(
                f,
                "The largest share that would fit now is memory {memory}, compute {compute}"
            ),
            (count, _) => write!(f, "A count of {count} would fit now"),
        }
    }
}
