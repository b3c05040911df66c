//! How many times over one request could be served.

use aliquot_api::Booking;

use crate::ask::{Ask, Asks, Offer, When};
use crate::gpu_set::GpuSet;
use crate::pick::Pick;
use crate::selection::Selections;
use crate::site::Site;
use crate::slot::{Mode, Slot};
use crate::{NodeId, Pod};

/// How many more pods could each get one request, as far as the GPUs go.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Units {
    pub total: u64,
    pub most_on_a_node: u64,
    /// On each model that could serve it if idle. Sorted.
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
    /// Of the only request of `pod`.
    pub(crate) fn count<'a>(
        pod: &Pod,
        sites: impl Iterator<Item = (NodeId, &'a Site)>,
        selections: &mut Selections,
    ) -> Self {
        let asks = Asks::new(pod, When::Now, selections);
        let (ask, mut units) = (&asks.all[0], Self::default());
        for (id, site) in sites {
            let offer = asks.offer(ask, (id, site), selections);
            if offer.is_enough() {
                let here = on_a_node(ask, offer, &site.open) as u64;
                units.total += here;
                units.most_on_a_node = units.most_on_a_node.max(here);
            }
            let matched = selections.verdict(ask.selection, id, site).matched;
            let slots = &site.node.slots;
            for at in matched
                .iter()
                .filter(|at| ask.fitting.suits(&slots[*at]).is_ok())
            {
                let model = &site.node.gpus[at].product_name;
                let booking = ask.fitting.least(&slots[at]);
                if !(units.kinds.iter()).any(|kind| kind.booking == booking && kind.model == *model)
                {
                    let profile = ask.fitting.smallest_profile(&slots[at]);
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

/// On the GPUs that are on `offer` among a node's `open` ones.
fn on_a_node(ask: &Ask<'_>, offer: Offer, open: &[(Slot, GpuSet)]) -> usize {
    let Offer { gpus, count } = offer;
    // Each GPU's daemon, if it has one, and the times that the request fits on it.
    let mut times: Vec<(Option<GpuSet>, usize)> = Vec::new();
    for (slot, alike) in open.iter().filter(|(_, alike)| !(*alike & gpus).is_empty()) {
        let daemon = match slot.mode {
            Some(Mode::Mps { gpus, .. }) => Some(gpus),
            _ => None,
        };
        let each = (daemon, on_a_gpu(ask, slot.clone(), count));
        times.extend(std::iter::repeat_n(each, (*alike & gpus).len()));
    }
    if ask.want.mps().is_some() {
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

fn on_a_gpu(ask: &Ask<'_>, slot: Slot, count: usize) -> usize {
    let (fitting, mut slots) = (&ask.fitting, [slot]);
    let mut times = 0;
    while fitting.fits(&slots[0], count).is_ok() {
        times += 1;
        let instance = fitting.instances(&slots[0]).next().map(|(_, spots)| spots);
        let pick = Pick {
            ask: 0,
            gpus: GpuSet::of(0),
            spots: Vec::from_iter(instance),
        };
        pick.occupy(fitting, &mut slots);
        match &mut slots[0] {
            Slot {
                mode: Some(Mode::Mig(layout)),
                geometry: Some(geometry),
                ..
            } => {
                let best = geometry.best(*layout, &pick.spots).into_iter().flatten();
                *layout = best.fold(*layout, |layout, spot| geometry.take(layout, spot));
            }
            Slot {
                mode: Some(Mode::Mps { count: size, .. }),
                ..
            } if fitting.want.shares_its_daemon() => *size = count,
            Slot {
                mode: Some(Mode::Mps { .. }),
                ..
            } => break,
            _ => {}
        }
    }
    times
}
