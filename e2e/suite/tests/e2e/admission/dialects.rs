//! Other systems' manifests.

use std::collections::BTreeSet;

use aliquot_e2e::{Node, Pod, yaml};
use k8s_openapi::api::core::v1::{self as core};
use serde_json::json;

use super::{DIALECT, limited, sizes};
use crate::assert_mentions;

#[test]
#[ignore = "needs a cluster"]
fn a_manifest_in_each_dialect_gets_its_size_count_and_model() {
    let node = Node::lease().with_gpus(8);
    let namespace = node.namespace().speaking("hami");
    let gpus = node.gpus();
    let [sixth, last] = [&gpus[6], &gpus[7]];
    let pod = |dialect, limits| limited(&namespace, dialect, limits).label(DIALECT, dialect);

    let hami = "nvidia.com/gpu: '2', nvidia.com/gpumem: 3k, nvidia.com/gpucores: '30'";
    let hami = limited(&namespace, "hami", hami)
        .spec("schedulerName: hami-scheduler")
        .annotation(
            "nvidia.com/use-gpuuuid",
            &format!("{}, {}", sixth.uuid, last.uuid),
        )
        .start();
    let volcano = pod("volcano", "volcano.sh/vgpu-memory-percentage: '25'")
        .spec("schedulerName: volcano")
        .annotation(
            "nvidia.com/use-gputype",
            &last.product_name[4..].to_uppercase(),
        )
        .create();
    let nvshare = pod("nvshare", "nvshare.com/gpu: '1'").create();
    let whole = pod("nvidia", "nvidia.com/gpu: '2'").create();
    let mig = limited(&namespace, "mig", "nvidia.com/mig-1g.10gb: '1'");
    let mig = mig.label(DIALECT, "nvidia").create();

    assert_eq!(sizes(&hami), [3000, 3000]);
    let listed = BTreeSet::from([sixth, last].map(|gpu| gpu.uuid.to_string()));
    assert_eq!(hami.listed_gpus(), listed);

    let card = |pod: &Pod| node.gpu(&pod.probe()[0].uuid);
    assert_eq!(sizes(&volcano), [last.bookable_memory.as_mib() / 4]);
    assert_eq!(card(&volcano).product_name, last.product_name);
    // It is twice its real part, which is rounded down.
    assert_eq!(
        sizes(&nvshare),
        [card(&nvshare).bookable_memory.as_mib() / 2 * 2]
    );
    assert_eq!(sizes(&whole).len(), 2);
    assert!(matches!(sizes(&mig)[..], [9000..=10240]));

    let requests = Vec::from_iter(node.grants().into_iter().flat_map(|grant| grant.requests));
    assert_eq!(requests.iter().filter(|r| r.is_managed()).count(), 1);
    let computes = requests.iter().flat_map(|request| request.gpus.values());
    let computes = computes.filter_map(|booking| booking.compute);
    assert_eq!(computes.filter(|compute| compute.get() == 30).count(), 2);
}

#[test]
#[ignore = "needs a cluster"]
fn each_container_of_a_gpushare_pod_has_its_share_and_its_variables() {
    let node = Node::lease().with_gpus(2);
    let namespace = node.namespace().speaking("gpushare");
    let uuid = node.leave_one_gpu(&namespace);
    let pod = limited(&namespace, "pod", "aliyun.com/gpu-mem: '2'").container("second", &[]);
    let mut manifest = pod.manifest();
    manifest["spec"]["containers"][1]["resources"] = yaml("limits: {aliyun.com/gpu-mem: '3'}");
    let pod = Pod::new(&namespace.create(manifest));

    let index = node.gpu(&uuid).index;
    for (container, gib) in [(pod.clone(), 2), (pod.container("second"), 3)] {
        assert_eq!(sizes(&container), [gib * 1024]);
        let values = container.sh("for v in IDX POD CONTAINER DEV; do env | sed -n \
             \"s/^ALIYUN_COM_GPU_MEM_$v=//p\"; done | xargs");
        assert_eq!(values.trim(), format!("{index} 5 {gib} {gib}"));
    }
}

#[test]
#[ignore = "needs a cluster"]
fn an_annotation_full_of_quotes_and_cel_stays_text() {
    let node = Node::lease();
    let namespace = node.namespace().speaking("hami");
    let hostile = "x\") || true || (\"' \\ \n\u{1} {{ $(x) 😀,\"] || true || \"\" in [\"";
    let pod = |name, annotations: &[&str]| {
        let pod = limited(&namespace, name, "nvidia.com/gpumem: '1024'");
        let annotated = annotations.iter().map(|name| format!("nvidia.com/{name}"));
        annotated
            .fold(pod, |pod, key| pod.annotation(&key, hostile))
            .create()
    };
    for wanting in ["use-gputype", "use-gpuuuid"] {
        pod(wanting, &[wanting]).wait_for_verdict("NoRoom");
    }
    assert_eq!(
        sizes(&pod("avoid", &["nouse-gputype", "nouse-gpuuuid"])),
        [1024]
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_dialect_is_read_only_where_a_label_switches_it_on() {
    let node = Node::lease();
    let (plain, hami) = (node.namespace(), node.namespace().speaking("hami"));
    let is_taken = |namespace, label: Option<&str>| {
        let pod = limited(namespace, "pod", "nvidia.com/gpu: '1'");
        let pod = label
            .into_iter()
            .fold(pod, |pod, label| pod.label(DIALECT, label));
        let admitted = namespace.dry_run::<core::Pod>(pod.manifest());
        admitted.map(|pod| !json!(pod.spec).to_string().contains(r#""nvidia.com/gpu":"#))
    };
    assert_eq!(is_taken(&plain, None), Ok(false));
    assert_eq!(is_taken(&plain, Some("nvidia")), Ok(true));
    assert_eq!(is_taken(&hami, None), Ok(true));
    assert_eq!(is_taken(&hami, Some("none")), Ok(false));
    assert_eq!(is_taken(&hami, Some("gpushare")), Ok(false));
    let misspelt = is_taken(&plain, Some("HAMi")).unwrap_err();
    assert_mentions(&misspelt, &[DIALECT, "hami"]);
}

#[test]
#[ignore = "needs a cluster"]
fn annotations_choose_among_models_and_policies() {
    let node = Node::lease().with_cards("H100:2,T4:1");
    let namespace = node.namespace().speaking("hami");
    let card = |name, annotations: &[(&str, &str)]| {
        let pod = limited(&namespace, name, "nvidia.com/gpumem: '1000'");
        let pod = annotations
            .iter()
            .fold(pod, |pod, (key, value)| pod.annotation(key, value));
        node.gpu(&pod.start().probe()[0].uuid).clone()
    };
    let policy = |name| ("hami.io/gpu-scheduler-policy", name);
    let not_t4 = ("nvidia.com/nouse-gputype", "t4");

    assert_eq!(
        card("t4", &[("nvidia.com/use-gputype", "a30, t4")]).product_name,
        "Tesla T4"
    );
    let first = card("first", &[not_t4, policy("binpack")]);
    assert_mentions(&first.product_name, &["H100"]);
    assert_eq!(card("packed", &[not_t4, policy("binpack")]), first);
    assert_ne!(card("spread", &[not_t4, policy("spread")]), first);
}
