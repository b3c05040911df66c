//! What a resize does to a grant. Only a grant with one request can be resized.
//!
//! While a resize is under way, the grant's request books the larger of the two sizes. So whatever
//! counts grants counts growth before the node uses it, and a shrink only once it has been made.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ShareSize;
use crate::{Booking, Bytes, GpuUuid, Grant, GrantedRequest, Memory, Resize, Sharing};

/// What a node has made of one attempt to resize a grant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ResizeAnswer {
    #[schemars(with = "i64")]
    pub attempt: u64,
    /// Why the grant keeps its old size, if it does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

/// Why a grant cannot have a size, however much room there is.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unresizable {
    #[error("the claim has {0} requests, and only a claim with one can be resized")]
    SeveralRequests(usize),
    #[error("the claim has admin access, which has no size")]
    Admin,
    #[error("the claim has whole GPUs, and only a share can be resized")]
    Whole,
    #[error("a MIG instance's size is fixed while a process uses it")]
    Mig,
    #[error(
        "the claim has managed memory, whose real memory and turns are fixed when it is allocated"
    )]
    Managed,
    #[error("under MPS, compute is fixed when each process starts")]
    MpsCompute,
    #[error(
        "under MPS, the driver holds the pod's processes to the {0} that they started with; \
         a claim with maxMemory can grow up to that"
    )]
    MpsMemory(Bytes),
    #[error("the claim's grant does not record its GPU's size; ask for a size, not a percentage")]
    Percentage,
}

impl Grant {
    /// This grant, which must be as it was allocated, at another size.
    pub fn resized(&self, size: ShareSize) -> Result<Self, Unresizable> {
        let mut resized = self.clone();
        match &self.requests[..] {
            _ if size == ShareSize::default() => {}
            [request] if request.admin => return Err(Unresizable::Admin),
            [request] if request.whole => return Err(Unresizable::Whole),
            [request] if request.is_mig() => return Err(Unresizable::Mig),
            [request] if request.is_managed() => return Err(Unresizable::Managed),
            [request] => {
                for booking in resized.requests[0].gpus.values_mut() {
                    resize_booking(request, booking, size)?;
                }
            }
            several => return Err(Unresizable::SeveralRequests(several.len())),
        }
        Ok(resized)
    }

    /// This grant on its way to the size of `target`.
    #[must_use]
    pub fn resizing_to(&self, target: &Self, attempt: Option<u64>) -> Self {
        let [from, to] = [self, target].map(|grant| {
            let bookings = grant.bookings();
            BTreeMap::from_iter(bookings.map(|(gpu, booking)| (gpu.clone(), booking.clone())))
        });
        Self {
            resize: Some(Box::new(Resize { from, to, attempt })),
            ..self.widened(target)
        }
    }

    /// The attempt that the node is to answer.
    pub fn resize_attempt(&self) -> Option<u64> {
        self.resize.as_ref()?.attempt
    }

    /// This grant as it is if its resize, if any, is given up.
    #[must_use]
    pub fn before_resize(&self) -> Self {
        self.settled(|resize| &resize.from)
    }

    /// This grant as it is once its resize, if any, has been made.
    #[must_use]
    pub fn after_resize(&self) -> Self {
        self.settled(|resize| &resize.to)
    }

    /// This grant, with at least the memory and compute that `other` has of each GPU.
    #[must_use]
    pub fn widened(&self, other: &Self) -> Self {
        let mut wide = self.clone();
        let bookings = wide.requests.iter_mut().flat_map(|it| it.gpus.values_mut());
        for (own, (_, other)) in bookings.zip(other.bookings()) {
            own.memory = own.memory.max(other.memory);
            own.compute = own.compute.max(other.compute);
            own.max_memory = own.max_memory.filter(|most| *most > own.memory);
        }
        wide
    }

    /// Whether it books all that `other`, which is the same grant at another size, does.
    pub fn covers(&self, other: &Self) -> bool {
        let mut pairs = self.bookings().zip(other.bookings());
        pairs.all(|((_, own), (_, its))| own.memory >= its.memory && own.compute >= its.compute)
    }

    /// Each GPU of each request.
    pub fn bookings(&self) -> impl Iterator<Item = (&GpuUuid, &Booking)> {
        self.requests.iter().flat_map(|request| &request.gpus)
    }

    fn settled(&self, side: impl Fn(&Resize) -> &BTreeMap<GpuUuid, Booking>) -> Self {
        let mut settled = self.clone();
        if let (Some(resize), [request]) = (settled.resize.take(), &mut settled.requests[..]) {
            request.gpus.clone_from(side(&resize));
        }
        settled
    }
}

fn resize_booking(
    request: &GrantedRequest,
    booking: &mut Booking,
    size: ShareSize,
) -> Result<(), Unresizable> {
    let memory = match (size.memory, booking.bookable) {
        (None, _) => booking.memory,
        (Some(Memory::Size(size)), _) => size,
        (Some(part), Some(bookable)) => part.on(bookable),
        (Some(_), None) => return Err(Unresizable::Percentage),
    };
    let compute = size.compute.or(booking.compute);
    if let Sharing::Mps(_) = request.sharing {
        if compute != booking.compute {
            return Err(Unresizable::MpsCompute);
        }
        // A lower limit is one that the claim chose for each of several processes, and it stays.
        let most = booking.max_memory.unwrap_or(booking.memory);
        if memory > most && booking.process_memory_limit >= Some(most) {
            return Err(Unresizable::MpsMemory(most));
        }
    }
    booking.max_memory = booking.max_memory.filter(|most| *most > memory);
    (booking.memory, booking.compute) = (memory, compute);
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn grant(mut request: Value, mut booking: Value) -> Grant {
        booking["bookable"] = json!("80Gi");
        request["name"] = json!("gpu");
        request["gpus"] = json!({"GPU-0": booking, "GPU-1": booking});
        if request["sharing"].is_null() {
            request["sharing"] = json!({"timeSlicing": {"interval": "Default"}});
        }
        let claim = json!({"namespace": "a", "name": "b", "uid": "c"});
        serde_json::from_value(json!({"claim": claim, "requests": [request]})).unwrap()
    }

    fn share(booking: Value) -> Grant {
        grant(json!({}), booking)
    }

    fn resized(grant: &Grant, size: Value) -> Result<Grant, Unresizable> {
        grant.resized(serde_json::from_value(size).unwrap())
    }

    #[test]
    fn each_gpu_gets_the_size_and_borrows_only_while_its_max_memory_is_above_that() {
        let original = share(json!({"memory": "8Gi", "maxMemory": "40Gi", "compute": 10}));
        for (size, booking) in [
            (
                json!({"memory": "25%"}),
                json!({"memory": "20Gi", "maxMemory": "40Gi", "compute": 10}),
            ),
            (
                json!({"memory": "50Gi", "compute": 5}),
                json!({"memory": "50Gi", "compute": 5}),
            ),
        ] {
            assert_eq!(resized(&original, size), Ok(share(booking)));
        }
    }

    #[test]
    fn a_resize_under_way_books_the_larger_of_each_figure_and_can_end_either_way() {
        let from = share(json!({"memory": "8Gi", "compute": 50}));
        let to = share(json!({"memory": "20Gi", "compute": 10}));
        let resizing = from.resizing_to(&to, Some(1));
        let both = share(json!({"memory": "20Gi", "compute": 50}));
        assert_eq!(resizing.requests, both.requests);
        assert!(resizing.covers(&from) && resizing.covers(&to) && !to.covers(&from));
        assert_eq!(
            [resizing.before_resize(), resizing.after_resize()],
            [from, to]
        );
    }

    #[test]
    fn what_cannot_change_is_refused() {
        use Unresizable::{Admin, Managed, Mig, MpsCompute, MpsMemory, Whole};
        let mps = json!({"sharing": {"mps": {"audience": {"scope": "cluster"}, "shmSize": "1Gi"}}});
        let limited = |limit| json!({"memory": "8Gi", "processMemoryLimit": limit});
        let borrower = json!({"memory": "8Gi", "maxMemory": "9Gi", "processMemoryLimit": "9Gi"});
        let mig = json!({"memory": "8Gi", "mig": {"profile": "1g", "start": 0, "size": 1}});
        let managed = json!({"memory": "8Gi", "managed": {"memory": "9Gi", "quantumSeconds": 1}});
        let (plain, more) = (json!({"memory": "8Gi"}), json!({"memory": "9Gi"}));
        for (request, booking, size, refusal) in [
            (&json!({"whole": true}), &plain, &more, Some(Whole)),
            (&json!({"admin": true}), &plain, &more, Some(Admin)),
            (&json!({}), &mig, &more, Some(Mig)),
            (&json!({}), &managed, &more, Some(Managed)),
            (&mps, &plain, &json!({"compute": 5}), Some(MpsCompute)),
            (&mps, &limited("8Gi"), &more, Some(MpsMemory(Bytes::gib(8)))),
            (&mps, &limited("8Gi"), &json!({"memory": "1Gi"}), None),
            (&mps, &limited("2Gi"), &more, None),
            (&mps, &borrower, &more, None),
        ] {
            let grant = grant(request.clone(), booking.clone());
            assert_eq!(resized(&grant, size.clone()).err(), refusal, "{grant:?}");
        }
        let mut two = share(plain);
        two.requests.push(two.requests[0].clone());
        assert_eq!(resized(&two, more), Err(Unresizable::SeveralRequests(2)));
    }
}
