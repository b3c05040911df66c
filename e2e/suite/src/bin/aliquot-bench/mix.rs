//! A cluster with some of everything: three models, five strategies, many sizes and many teams.
//! It is random, and the same in every run.

use aliquot_api::{API_VERSION, GpuBudget, PARENT_LABEL};
use aliquot_e2e::{FakeNode, block_on, client, concurrently, create_all};
use fastrand::Rng;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::Namespace;
use kube::api::PostParams;
use kube::{Api, Client, Resource};
use nvidia_sim_protocol::Model;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::etcd;
use crate::share::{Share, Strategy};
use crate::workload::{self, Allocator, GPUS, Resident, stored_pod_and_claim};

pub const SEED: u64 = 1;

const MODELS: [Model; 4] = [Model::H100, Model::H100, Model::A100, Model::T4];
const NODES_FOR_A_TEAM: usize = 25;

/// The parent of every team's namespace.
const COMPANY: &str = "company";

/// As many as the MIG instances of [`Mix::residents_of_gpu`] leave room for.
const MOST_ON_A_GPU: usize = 5;

pub struct Mix {
    rng: Rng,
    nodes: usize,
}

impl Mix {
    /// Creates the teams' namespaces.
    pub fn new(nodes: usize) -> Self {
        let mix = Self {
            rng: Rng::with_seed(SEED),
            nodes,
        };
        let teams = (mix.teams())
            .map(|name| json!({"metadata": {"name": name, "labels": {PARENT_LABEL: COMPANY}}}));
        let all = teams.chain([json!({"metadata": {"name": COMPANY}})]);
        block_on(create_all(&Api::<Namespace>::all(client()), all));
        mix
    }

    pub fn teams(&self) -> impl Iterator<Item = String> + Clone + use<> {
        (0..self.nodes.div_ceil(NODES_FOR_A_TEAM)).map(team)
    }

    pub fn any_team(&mut self) -> String {
        team(self.rng.usize(..self.teams().count()))
    }

    /// Gives the company and each team a budget, which is large enough to stop no pod.
    pub fn create_budgets(&self) {
        let budgets = self.teams().chain([COMPANY.into()]).map(|namespace| {
            json!({"apiVersion": API_VERSION, "kind": "GpuBudget",
                "metadata": {"namespace": namespace, "name": "gpus"},
                "spec": {"limits": {"gpus": 2 * self.nodes * GPUS}}})
        });
        block_on(create_each::<GpuBudget>(client(), budgets));
    }

    pub fn store_empty_nodes(&mut self, allocator: Allocator) {
        etcd::store((0..self.nodes).flat_map(|n| allocator.objects(&self.node(n).0, &[], true)));
    }

    /// Each node has that many `claims`, which leave no GPU half free.
    pub fn store_busy_nodes(&mut self, claims: usize) {
        etcd::store((0..self.nodes).flat_map(|number| {
            let (node, model) = self.node(number);
            let mut counts = [1; GPUS];
            for _ in GPUS..claims {
                let open = counts.iter_mut().filter(|count| **count < MOST_ON_A_GPU);
                *self.rng.choice(Vec::from_iter(open)).expect("they fit") += 1;
            }
            let residents =
                (0..GPUS).flat_map(|gpu| self.residents_of_gpu(gpu, model, counts[gpu]));
            Allocator::Aliquot.objects(&node, &Vec::from_iter(residents), true)
        }));
    }

    /// Pods that fit on no busy node, in hundreds of shapes. The first is `waiting-0`, of `team-0`.
    pub fn store_waiting_pods(&mut self, count: usize) {
        let teams = self.teams().cycle().take(count).enumerate();
        etcd::store(teams.flat_map(|(number, team)| {
            let strategy = self.pick(&[Strategy::TimeSliced, Strategy::Mps]);
            let share = Share::new(strategy, self.rng.u64(55..=100));
            let spec = Allocator::Aliquot.claim_spec(self.rng.usize(1..=GPUS), &share);
            let [mut pod, claim] = stored_pod_and_claim(&team, &format!("waiting-{number}"), spec);
            // kube-scheduler would spend minutes trying each on every node, and its writes would
            // be counted.
            pod["spec"]["schedulerName"] = json!("none");
            [claim, pod]
        }));
    }

    /// What a workload asks for: how many GPUs, and how much of each.
    pub fn request(&mut self) -> (usize, Share) {
        let model = self.pick(&MODELS);
        let strategy = self.strategy(model, true);
        let (count, percent) = match strategy {
            Strategy::Whole => (self.pick(&[1, 1, 1, 2, 4]), 100),
            _ => (1, self.rng.u64(5..=50)),
        };
        let selects_model = self.rng.u8(..3) == 0;
        let share = Share {
            strategy,
            percent,
            // kube-scheduler has no percentages, and must not be left fewer cards than Aliquot.
            model: if selects_model { model } else { Model::T4 },
            selects_model,
        };
        (count, share)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn node(&mut self, number: usize) -> (FakeNode, Model) {
        let model = self.pick(&MODELS);
        (workload::node(number, model).with_mig(model), model)
    }

    fn strategy(&mut self, model: Model, may_be_whole: bool) -> Strategy {
        let mut choices = vec![Strategy::TimeSliced; 3];
        choices.extend([Strategy::Mps, Strategy::Mps, Strategy::Managed]);
        choices.extend(model.supports_mig().then_some(Strategy::Mig(0)));
        choices.extend(
            may_be_whole
                .then_some([Strategy::Whole; 3])
                .iter()
                .flatten(),
        );
        self.pick(&choices)
    }

    fn residents_of_gpu(&mut self, gpu: usize, model: Model, count: usize) -> Vec<Resident> {
        let (strategy, daemons_team) = (self.strategy(model, count == 1), self.any_team());
        let each = 50_u64.div_ceil(count as u64)..=90 / count as u64;
        let resident = |nth| {
            let (strategy, percent) = match (strategy, nth) {
                (Strategy::Whole, _) => (strategy, 100),
                // Half of the GPU, and then the slices of the other half.
                (Strategy::Mig(_), 0) => (Strategy::Mig(4), 42),
                (Strategy::Mig(_), _) => (Strategy::Mig(nth - 1), 14),
                _ => (strategy, self.rng.u64(each.clone())),
            };
            Resident {
                namespace: match strategy {
                    Strategy::Mps => daemons_team.clone(),
                    _ => self.any_team(),
                },
                gpus: gpu..gpu + 1,
                share: Share {
                    model,
                    ..Share::new(strategy, percent)
                },
            }
        };
        (0..).take(count).map(resident).collect()
    }
}

pub fn team(number: usize) -> String {
    format!("team-{number}")
}

/// Creates each object in the namespace that it names.
pub async fn create_each<K>(client: Client, objects: impl IntoIterator<Item = Value>)
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    K: Clone + std::fmt::Debug + DeserializeOwned + Serialize,
{
    concurrently(objects, async |object| {
        let object: K = serde_json::from_value(object).expect("the manifest is of that kind");
        let namespace = object.meta().namespace.as_deref();
        let api = Api::<K>::namespaced(client.clone(), namespace.expect("it has a namespace"));
        api.create(&PostParams::default(), &object).await
    })
    .await;
}
