//! Keeps the meaning of a LimitRange for limits that become a claim.
//!
//! Kubernetes fills in its defaults before the webhooks and again after them, and checks its bounds
//! last of all, on a pod whose limits are gone by then. So each resource that a LimitRange names
//! stays in the pod as a zero, which takes no default, is under any `max` and needs no node that has
//! the resource. The bounds are checked here, on what the pod asked for.
//!
//! No zero passes a `min` or a ratio. Those are moved to items of a type that Kubernetes skips.

mod resize;

use aliquot_api::Quantity;
use serde_json::{Map, Value, json};

use crate::admitted::{names_claim, record};
use crate::pod::{self, Role, text};
use crate::translate::Taken;
use crate::{Counts, Dialects, InvalidPod, SHORT_FORM, Translation};

/// Precedes `Container` or `Pod` in the type of an item that only the webhook reads.
const OUR_TYPES: &str = "aliquot.dev/";

/// Where Kubernetes says which defaults it has filled in.
const DEFAULTED: &str = "kubernetes.io/limit-ranger";

const MIN: &str = "min";
const MAX: &str = "max";
const RATIO: &str = "maxLimitRequestRatio";

/// The container's amount of a resource depends on the GPU that it gets, so no bound can be checked.
struct Incomparable;

/// The LimitRanges of one namespace.
pub struct LimitRanges(pub Vec<Value>);

impl LimitRanges {
    /// Each item, with its LimitRange's name.
    fn items(&self) -> impl Iterator<Item = (&Value, &Value)> {
        self.0.iter().flat_map(|range| {
            pod::items(&range["spec"]["limits"]).map(|item| (&range["metadata"]["name"], item))
        })
    }

    /// Removes the defaults that Kubernetes filled in for resources that the container did name, in
    /// its record or as a request alone. Defaults in a dialect that the container does not use
    /// become zeros.
    pub fn without_false_defaults(&self, dialects: &Dialects, pod: &Value) -> Value {
        let note = text(&pod["metadata"]["annotations"][DEFAULTED]);
        let mut rest = pod.clone();
        for container in pod::containers_mut(&mut rest) {
            let [requests, limits] = ["request", "limit"].map(|kind| {
                let amounts = &container["resources"][format!("{kind}s")];
                let is_default = |name: &String| {
                    dialects.iter().any(|(_, dialect)| dialect.has_name(name))
                        && self.may_default(name, &amounts[name])
                };
                let names = defaulted(&note, kind, &text(&container["name"]));
                Vec::from_iter(names.filter(is_default))
            });
            let recorded = record(container).map(|taken| taken.limits);
            let defaults = Vec::from_iter(limits.iter().chain(&requests).cloned());
            let mut own = pod::amounts(container, |name| !defaults.iter().any(|it| it == name));
            own.extend(recorded.clone().unwrap_or_default());
            for name in limits {
                let is_recorded = recorded.as_ref().is_some_and(|all| all.contains_key(&name));
                let request = container["resources"]["requests"][&name].clone();
                if !request.is_null() && !requests.contains(&name) {
                    own.insert(name.clone(), request.clone());
                    container["resources"]["limits"][&name] = request;
                } else if is_recorded {
                    pod::remove_amounts(container, |resource, _| resource == name);
                }
            }
            // If the record has the resource, a request without a limit can only be a
            // `defaultRequest`.
            for name in requests {
                let is_recorded = recorded.as_ref().is_some_and(|all| all.contains_key(&name));
                if is_recorded && container["resources"]["limits"][&name].is_null() {
                    pod::remove_amounts(container, |resource, _| resource == name);
                }
            }
            silence_other_dialects(dialects, container, &own, &defaults);
            let short = dialects.get(SHORT_FORM);
            for name in &defaults {
                if short.is_some_and(|short| short.rules_out_default(&own, name)) {
                    pod::set_zero(container, name);
                }
            }
            // A default for how much a share may borrow is no reason to refuse other containers.
            own.extend(pod::amounts(container, |name| {
                defaults.iter().any(|it| it == name)
            }));
            let whole = dialects
                .iter()
                .filter(|(_, dialect)| !dialect.has_size(&own));
            for name in whole.filter_map(|(_, dialect)| dialect.max_memory.as_ref()) {
                if defaults.contains(name) {
                    pod::set_zero(container, name);
                }
            }
        }
        rest
    }

    /// Whether `amount` can be a LimitRange's default. The annotation alone is no proof, since a
    /// copy of a pod keeps the original's. If no default is known, any amount passes, since the API
    /// server may know of a LimitRange that the webhook has not seen yet.
    fn may_default(&self, resource: &str, amount: &Value) -> bool {
        let defaults = (self.items()).flat_map(|(_, item)| {
            [
                &item["default"][resource],
                &item["defaultRequest"][resource],
            ]
        });
        let known = Vec::from_iter(defaults.filter_map(quantity));
        quantity(amount).is_some_and(|amount| known.is_empty() || known.contains(&amount))
    }

    /// Checks what the containers that get GPUs asked for.
    pub fn check(&self, dialects: &Dialects, admitted: &Translation) -> Result<(), InvalidPod> {
        let containers = pod::containers(&admitted.pod).zip(&admitted.taken);
        let asking = Vec::from_iter(containers.filter_map(|((role, container), taken)| {
            let taken = taken.as_ref().filter(|_| names_claim(container))?;
            Some((role, text(&container["name"]), taken))
        }));
        let is_taken = |resource: &str| admitted.resources().any(|name| name == resource);
        for (range, item, bound, resource, written) in self.bounds() {
            let kind = text(&item["type"]);
            let own_kind = kind.strip_prefix(OUR_TYPES);
            let is_known = dialects.iter().any(|(_, one)| one.has_name(resource));
            let is_ours = is_taken(resource) || (is_known && (own_kind.is_some() || bound == MAX));
            if !is_ours {
                continue;
            }
            let refuse = |problem| InvalidPod::LimitRange {
                range: text(range),
                problem,
            };
            let amounts = asking.iter().map(|(role, name, taken)| {
                let amount = self.amount(dialects, taken, bound, resource);
                let amount = amount.map_err(|Incomparable| {
                    refuse(format!(
                        "the max of {resource} is {}, which the limits of container {name} cannot \
                         be compared with; ask in the same terms, or have an admin add a max on \
                         one of the container's own resource names",
                        text(written)
                    ))
                });
                Ok((*role, name, amount?))
            });
            let amounts = amounts.collect::<Result<Vec<_>, InvalidPod>>()?.into_iter();
            let subjects = match own_kind.unwrap_or(&kind) {
                "Container" => {
                    let each =
                        amounts.map(|(_, name, amount)| (format!("container {name}"), amount));
                    each.collect()
                }
                "Pod" => vec![("the pod".to_owned(), total(amounts.map(|(r, _, n)| (r, n))))],
                _ => continue,
            };
            // For its own item types, Kubernetes itself refuses a pod that lacks the resource.
            let judged = |(_, amount): &(_, Option<u64>)| amount.is_some() || own_kind.is_some();
            for (subject, amount) in subjects.into_iter().filter(judged) {
                if !amount.is_some_and(|amount| allows(bound, written, amount)) {
                    let amount = amount.map_or("none".into(), |amount| like(written, amount));
                    let written = text(written);
                    return Err(refuse(format!(
                        "the {bound} of {resource} is {written}, but {subject} asks for {amount}"
                    )));
                }
            }
            if own_kind.is_none() && !allows(bound, written, 0) {
                return Err(refuse(format!(
                    "Kubernetes cannot check the {bound} of {resource} once that is a claim; an \
                     admin must move it to an item of type {OUR_TYPES}{kind}, which any change \
                     to the LimitRange does if the namespace has the dialect's label"
                )));
            }
        }
        Ok(())
    }

    /// A container's amount of `resource`, to compare with a `bound` on it. A pod chooses its own
    /// dialect, so if that one has no `max`, the `max` of every other dialect applies.
    fn amount(
        &self,
        dialects: &Dialects,
        taken: &Taken,
        bound: &str,
        resource: &str,
    ) -> Result<Option<u64>, Incomparable> {
        let capped = || {
            let maximums = self.bounds().filter(|(_, _, bound, ..)| *bound == MAX);
            maximums.map(|(.., resource, _)| resource)
        };
        let uncapped = (dialects.get(&taken.dialect))
            .filter(|own| bound == MAX && !capped().any(|name| own.has_name(name)));
        let Some((own, counts)) = uncapped.zip(dialects.counts(resource)) else {
            let own = dialects.get(&taken.dialect);
            let is_count = own.is_some_and(|own| own.count.as_deref() == Some(resource));
            let class = taken.classes.keys().next().filter(|_| is_count);
            let amount = taken.limits.get(class.map_or(resource, String::as_str));
            let amount = amount.and_then(quantity);
            return Ok(amount.and_then(Quantity::units));
        };
        let gpu_requests = own.read(&taken.limits).map_err(|_| Incomparable)?;
        if let Some(amount) = counts.in_limits(&gpu_requests) {
            return Ok(Some(amount));
        }
        // If there is a `max` on both the size and the percentage, each applies only to requests in
        // its own unit.
        let mut others = capped().filter_map(|name| dialects.counts(name));
        let is_judged =
            |other: Counts| other.is_memory() && other.in_limits(&gpu_requests).is_some();
        if counts.is_memory() && others.any(is_judged) {
            return Ok(Some(0));
        }
        Err(Incomparable)
    }

    /// Each LimitRange's name, item, kind of bound, resource and amount.
    fn bounds(&self) -> impl Iterator<Item = (&Value, &Value, &'static str, &String, &Value)> {
        self.items().flat_map(|(range, item)| {
            [MAX, MIN, RATIO].into_iter().flat_map(move |bound| {
                let amounts = item[bound].as_object().into_iter().flatten();
                amounts.map(move |(resource, amount)| (range, item, bound, resource, amount))
            })
        })
    }

    /// Sets each resource that was removed from `written` to zero, if some item names it.
    pub fn leave_zeros(&self, written: &Value, admitted: &mut Value) {
        let fields = [MIN, MAX, RATIO, "default", "defaultRequest"];
        let is_named = |resource: &str| {
            let mut items = self.items();
            items.any(|(_, item)| fields.iter().any(|field| !item[*field][resource].is_null()))
        };
        for ((_, was), container) in pod::containers(written).zip(pod::containers_mut(admitted)) {
            let mut had = pod::amounts(was, |_| true);
            had.extend(record(container).into_iter().flat_map(|taken| taken.limits));
            let left = pod::amounts(container, |_| true);
            for name in had.keys() {
                if !left.contains_key(name) && is_named(name) {
                    pod::set_zero(container, name);
                }
            }
        }
    }
}

impl Dialects {
    /// The LimitRange, with each bound that a zero would fail moved to an item of Aliquot's type,
    /// for the names of the short form and of `dialect`. A `min` of zero is left in its place, so
    /// that Kubernetes still demands that the resource be named.
    pub fn move_bounds(&self, range: &Value, dialect: Option<&str>) -> Result<Value, InvalidPod> {
        let spoken = self.spoken(dialect)?;
        let mut moved = range.clone();
        let ranges = LimitRanges(vec![range.clone()]);
        for (_, item, bound, resource, amount) in ranges.bounds() {
            let kind = text(&item["type"]);
            let is_spoken = spoken.iter().any(|(_, one)| one.has_name(resource));
            if !is_spoken || !matches!(&*kind, "Container" | "Pod") || allows(bound, amount, 0) {
                continue;
            }
            let items = pod::list(&mut moved["spec"], "limits")?;
            let mut patch = |kind: String, fields: Value| {
                let at = items.iter().position(|item| item["type"] == kind);
                let at = at.unwrap_or_else(|| {
                    items.push(json!({"type": kind}));
                    items.len() - 1
                });
                json_patch::merge(&mut items[at], &fields);
            };
            let own = format!("{OUR_TYPES}{kind}");
            patch(own, json!({bound: {resource: amount}}));
            patch(kind, json!({RATIO: {resource: null}, MIN: {resource: "0"}}));
        }
        Ok(moved)
    }
}

/// Turns into zeros the `defaults` that are in another dialect than the container's `own` amounts. A
/// container that requests nothing itself uses the short form, if it has a default in that.
fn silence_other_dialects(
    dialects: &Dialects,
    container: &mut Value,
    own: &Map<String, Value>,
    defaults: &[String],
) {
    let asked = |amounts: &Map<String, Value>| {
        let asked = (amounts.iter())
            .filter(|(name, amount)| dialects.counts(name).is_some() && !pod::is_zero(amount));
        Vec::from_iter(asked.map(|(name, _)| name.clone()))
    };
    let mut spoken = asked(own);
    if let Some(short) = dialects.get(SHORT_FORM).filter(|_| spoken.is_empty()) {
        spoken = asked(&pod::amounts(container, |name| short.has_name(name)));
    }
    let is_spoken = |name| (spoken.iter()).any(|own| dialects.have_dialect_in_common(own, name));
    for name in defaults {
        if !spoken.is_empty() && !is_spoken(name) {
            pod::set_zero(container, name);
        }
    }
}

/// The resources that Kubernetes' `note` says it gave a container as a `limit` or as a `request`. It
/// reads `LimitRanger plugin set: a, b limit for container x; a request for init container y`.
fn defaulted(note: &str, kind: &str, container: &str) -> impl Iterator<Item = String> + use<> {
    let (_, entries) = note.split_once(": ").unwrap_or_default();
    let ends = ["", "init "].map(|role| format!(" {kind} for {role}container {container}"));
    let lists = (entries.split("; "))
        .filter_map(|entry| ends.iter().find_map(|end| entry.strip_suffix(end.as_str())));
    let names = lists.flat_map(|list| list.split(", ")).map(String::from);
    Vec::from_iter(names).into_iter()
}

fn quantity(amount: &Value) -> Option<Quantity> {
    text(amount).parse().ok()
}

/// `None` if no container has an amount.
fn total(amounts: impl Iterator<Item = (Role, Option<u64>)>) -> Option<u64> {
    let amounts = Vec::from_iter(amounts.filter_map(|(role, amount)| Some((role, amount?))));
    (!amounts.is_empty()).then(|| pod::peak(amounts))
}

/// Whether `amount` is within the bound. A GPU's request equals its limit, so every ratio holds
/// unless the amount is zero.
fn allows(bound: &str, written: &Value, amount: u64) -> bool {
    // A bound can be unreadable only by being too large.
    let written = quantity(written).unwrap_or(Quantity::from_nanos(i128::MAX));
    let amount = Quantity::from(i64::try_from(amount).unwrap_or(i64::MAX));
    match bound {
        MIN => amount >= written,
        MAX => amount <= written,
        _ => amount > Quantity::default(),
    }
}

/// Formats `amount` as a size, if the bound that it is compared with is written as one.
fn like(bound: &Value, amount: u64) -> String {
    if text(bound).ends_with('i') && amount.is_multiple_of(1 << 20) {
        return aliquot_api::Bytes::floor(amount).to_string();
    }
    amount.to_string()
}
