//! Counts how many more times one request could be served.

use aliquot_api::Booking;

use crate::assignment::Assignment;
use crate::gpu_set::GpuSet;
use crate::gpu_state::{GpuState, Mode};
use crate::node_info::NodeInfo;
use crate::query::{Offer, Query, RequestData, When};
use crate::selection::Selections;
use crate::{NodeId, Pod};

/// How many more pods could each get one request, as far as the GPUs go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Units {
    pub total: u64,
    pub most_on_a_node: u64,
    /// What a unit is on each model that could serve the request when idle, sorted.
    pub kinds: Vec<UnitKind>,
}

/// What a request would book of one model.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnitKind {
    pub model: String,
    pub booking: Booking,
    pub mig_profile: Option<String>,
}

impl Units {
    /// Counts the units of `pod`'s only request.
    pub(crate) fn count<'a>(
        pod: &Pod,
        infos: impl Iterator<Item = (NodeId, &'a NodeInfo)>,
        selections: &mut Selections,
    ) -> Self {
        let query = Query::new(pod, When::Now, selections);
        let (request, mut units) = (&query.all[0], Self::default());
        for (id, info) in infos {
            let offer = query.offer(request, (id, info), selections);
            if offer.is_enough() {
                let here = on_a_node(request, offer, &info.open) as u64;
                units.total += here;
                units.most_on_a_node = units.most_on_a_node.max(here);
            }
            let matched = selections.verdict(request.selection, id, info).matched;
            let states = &info.node.states;
            for at in matched
                .iter()
                .filter(|at| request.filter.fits_when_idle(&states[*at]).is_ok())
            {
                let model = &info.node.gpus[at].product_name;
                let booking = request.filter.least(&states[at]);
                if !(units.kinds.iter()).any(|kind| kind.booking == booking && kind.model == *model)
                {
                    let profile = request.filter.smallest_profile(&states[at]);
                    units.kinds.push(UnitKind {
                        model: model.clone(),
                        booking,
                        mig_profile: profile.map(|profile| profile.about.name.clone()),
                    });
                }
            }
        }
        (units.kinds).sort_by_key(|kind| (kind.model.clone(), kind.booking.memory));
        units
    }
}

/// The units that fit on the GPUs of `offer`, which are among a node's `open` ones.
fn on_a_node(request: &RequestData<'_>, offer: Offer, open: &[(GpuState, GpuSet)]) -> usize {
    let Offer { gpus, count } = offer;
    // Each GPU's daemon, if it has one, and the times that the request fits on it.
    let mut times: Vec<(Option<GpuSet>, usize)> = Vec::new();
    for (state, alike) in open.iter().filter(|(_, alike)| !(*alike & gpus).is_empty()) {
        let daemon = match &state.mode {
            Some(Mode::Mps(daemon)) => Some(daemon.gpus),
            _ => None,
        };
        let each = (daemon, on_a_gpu(request, state.clone(), count));
        times.extend(std::iter::repeat_n(each, (*alike & gpus).len()));
    }
    if request.spec.mps().is_some() {
        // A daemon's GPUs fill up together.
        times.sort_unstable_by(|a, b| b.cmp(a));
        let daemons = times.chunk_by(|a, b| a.0 == b.0);
        let sets = daemons.flat_map(|gpus| gpus.chunks_exact(count));
        return sets.map(|set| set[count - 1].1).sum();
    }
    // Each unit has `count` different GPUs, so no GPU counts more often than there are units.
    let places = |units: usize| times.iter().map(|(_, n)| units.min(*n)).sum::<usize>();
    let most = places(usize::MAX) / count;
    let mut fewer = (1..=most).rev();
    let units = fewer.find(|units| places(*units) >= units * count);
    units.unwrap_or(0)
}

fn on_a_gpu(request: &RequestData<'_>, state: GpuState, count: usize) -> usize {
    let (filter, mut states) = (&request.filter, [state]);
    let mut times = 0;
    while filter.fits(&states[0], count).is_ok() {
        times += 1;
        let instance = filter.instances(&states[0]).next().map(|(_, spots)| spots);
        let assignment = Assignment {
            request: 0,
            gpus: GpuSet::of(0),
            spots: Vec::from_iter(instance),
        };
        assignment.occupy(filter, &mut states);
        match &mut states[0] {
            GpuState {
                mode: Some(Mode::Mig(layout)),
                geometry: Some(geometry),
                ..
            } => {
                let best = geometry
                    .best(*layout, &assignment.spots)
                    .into_iter()
                    .flatten();
                *layout = best.fold(*layout, |layout, spot| geometry.take(layout, spot));
            }
            GpuState {
                mode: Some(Mode::Mps(daemon)),
                ..
            } if filter.spec.shares_its_daemon() => daemon.count = count,
            GpuState {
                mode: Some(Mode::Mps(_)),
                ..
            } => break,
            _ => {}
        }
    }
    times
}
