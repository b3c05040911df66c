//! The mix: the most recent pods, which are used to predict the next ones.

use std::collections::VecDeque;
use std::sync::Arc;

use aliquot_api::{MAX_DEVICES, Memory, MigSettings, Percent, Ratio, Share};
use aliquot_selector::Selector;
use foldhash::HashMap;

use crate::filter::{GpuFilter, ModeKey};
use crate::gpu_state::{GpuKind, WHOLE};
use crate::{Count, Pod, Resources};

/// How many pods the mix has. That is enough to notice a shape that is one pod in five hundred.
const WINDOW: usize = 2048;

#[derive(Debug, Default)]
pub(super) struct Mix {
    pub pods: VecDeque<Sample>,
    /// How often each shape occurs in `pods`. Only sums are taken over it, so its order does not
    /// matter.
    pub shapes: HashMap<Arc<Shape>, i64>,
}

#[derive(Debug)]
pub(super) struct Sample {
    pub shapes: Vec<Arc<Shape>>,
    pub resources: Resources,
}

/// A request's first alternative, without its names.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub share: Option<Share>,
    pub count: usize,
    pub mode_key: ModeKey,
    pub selectors: Vec<Selector>,
}

impl Sample {
    /// `None` if the pod books no GPU.
    pub fn new(pod: &Pod) -> Option<Self> {
        let shapes = pod.claims.iter().flat_map(|claim| {
            let first_choices = claim
                .requests
                .iter()
                .filter_map(|subrequests| subrequests.first());
            first_choices
                .filter(|subrequest| !subrequest.admin)
                .map(|subrequest| Shape {
                    share: (subrequest.config.share).or(subrequest
                        .config
                        .mig
                        .as_ref()
                        .map(roughly)),
                    count: match subrequest.count {
                        Count::Exactly(count) => count.clamp(1, MAX_DEVICES),
                        Count::All => 1,
                    },
                    mode_key: GpuFilter::new(&claim.claim, subrequest).mode_key,
                    selectors: subrequest.selectors.clone(),
                })
        });
        let shapes: Vec<_> = shapes.map(Arc::new).collect();
        let resources = pod.resources;
        (!shapes.is_empty()).then_some(Self { shapes, resources })
    }
}

/// The share that a MIG instance roughly equals, on a GPU with the usual seven compute slices.
fn roughly(mig: &MigSettings) -> Share {
    let slices = mig.profile.as_ref().and_then(|name| name.compute_slices());
    let named = Percent::new(slices.unwrap_or(1).clamp(1, 7) * (100 / 7));
    Share {
        memory: mig.memory.unwrap_or(Memory::Part(1)),
        compute: mig.compute.max(named),
        ratio: Ratio::ONE,
    }
}

impl Mix {
    pub fn add(&mut self, mut pod: Sample) {
        for shape in &mut pod.shapes {
            let entry = self.shapes.entry(shape.clone());
            *shape = entry.key().clone();
            *entry.or_default() += 1;
        }
        self.pods.push_back(pod);
        if self.pods.len() > WINDOW {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        for shape in self.pods.pop_front().into_iter().flat_map(|pod| pod.shapes) {
            match self.shapes.get_mut(&shape) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.shapes.remove(&shape)),
            }
        }
    }
}

impl Shape {
    /// The total capacity that the shape takes on GPUs of this kind.
    pub fn size(&self, kind: GpuKind) -> i64 {
        let each = kind.greatest_part(kind.books(self.share)).clamp(1, WHOLE);
        each * self.count as i64
    }
}
