//! The images and pods that people really use, and what they find of the driver.

use aliquot_e2e::{Node, Pod, gpu, until};

use crate::assert_mentions;

/// Its loader cache names a `libcuda` of driver 570.
const COMPAT_IMAGE: &str = "image: localhost/aliquot-compat:dev";

fn loaded_libcuda(pod: &Pod, variables: &str) -> String {
    let trace = "LD_PRELOAD=libcuda.so.1 LD_TRACE_LOADED_OBJECTS=1 busybox";
    pod.sh(&format!(
        "realpath $({variables} {trace} | awk '/libcuda/ {{ print $3 }}')"
    ))
}

#[test]
#[ignore = "needs a cluster"]
fn an_images_own_libcuda_is_used_only_if_it_is_newer_than_the_nodes() {
    let node = Node::lease();
    let check = |expected: &str| {
        let namespace = node.namespace();
        let pod = (namespace.pod("pod").gpu("{memory: 2Gi}").user(1000))
            .main(COMPAT_IMAGE)
            .main("securityContext: {readOnlyRootFilesystem: true}")
            .start();
        assert_eq!(pod.fill()[0].limit_mib(), 2048);
        for variables in ["", "LD_LIBRARY_PATH=/usr/local/nvidia/lib64"] {
            assert_mentions(&loaded_libcuda(&pod, variables), &[expected]);
        }
        assert_mentions(
            &pod.sh("ldconfig -p"),
            &["libnvidia-ml.so.1 (", "libc.so.6 ("],
        );
    };
    check("-linux-gnu/libcuda.so.1");

    let load =
        |version| format!("nvidia-sim unload --force; nvidia-sim load --driver-version {version}");
    let is_loaded = |version: &str| {
        let driver = node.inventory().driver;
        driver.is_some_and(|driver| driver.version.to_string() == version)
    };
    let own = node.driver().driver_version.to_string();
    let older = node.change(&load("550.163.01"), &load(&own));
    until("the older driver", || is_loaded("550.163.01"));
    check("compat/libcuda.so.570");
    drop(older);
    until("the node's own driver", || is_loaded(&own));
}

#[test]
#[ignore = "needs a cluster"]
fn vulkan_egl_opencl_optix_and_video_find_their_files() {
    let node = Node::lease();
    let namespace = node.namespace();
    let pod = namespace.pod("pod").gpu("{memory: 2Gi}").user(1000).start();
    let uuid = pod.probe().remove(0).uuid;
    let minor = node.driver_gpu(&uuid).minor;
    let found = pod.sh(r#"
        named=$(cat /etc/vulkan/icd.d/* /usr/share/glvnd/egl_vendor.d/* /usr/share/egl/*/* /etc/OpenCL/vendors/*)
        for name in $(echo "$named" | grep -o 'lib[A-Za-z_-]*\.so\.[0-9]') libnvoptix.so.1 libnvcuvid.so.1 libnvidia-encode.so.1; do
            LD_PRELOAD=$name LD_TRACE_LOADED_OBJECTS=1 busybox | grep -o "$name => /"
        done
        ls /usr/share/nvidia/nvoptix.bin /usr/lib64/gbm/nvidia-drm_gbm.so /usr/lib64/vdpau/libvdpau_nvidia.so.1
        cat /etc/nvidia/nvidia-application-profiles-rc.d/*
        echo; echo /dev/dri/[cr]*
    "#);
    let nodes = format!(
        "\n/dev/dri/card{} /dev/dri/renderD{}\n",
        32 + minor,
        160 + minor
    );
    let mask = format!("\"EGLVisibleDGPUDevices\",{:#x}", 1 << minor);
    let loaded = [
        "GLX_nvidia.so.0 =>",
        "EGL_nvidia.so.0 =>",
        "gbm.so.1 =>",
        "opencl.so.1 =>",
    ];
    assert_mentions(&found, &[&loaded[..], &[&nodes, &mask]].concat());
}

#[test]
#[ignore = "needs a cluster"]
fn cuda_in_a_privileged_pod_sees_only_the_pods_own_gpus() {
    let node = Node::lease().with_gpus(4);
    let [whole, shared, cut] = [1, 2, 3].map(|at| node.gpus()[at].uuid.to_string());
    let namespace = node.namespace();
    let privileged = |name| {
        namespace
            .pod(name)
            .main("securityContext: {privileged: true}")
    };
    let both = (privileged("both").gpu(gpu("{}").on(&whole)))
        .gpu(gpu("{memory: 2Gi}").on(&shared))
        .create();
    let instance = |name| privileged(name).gpu(gpu("{mig: {profile: 1g.10gb}}").on(&cut));
    let instances = ["first", "second"].map(|name| instance(name).start());

    both.wait_until_running();
    assert_eq!(
        Vec::from_iter(both.probe().into_iter().map(|gpu| gpu.uuid)),
        [&*whole, &shared]
    );
    assert_mentions(&both.sh("CUDA_VISIBLE_DEVICES=0 cuda-probe"), &[&whole]);
    assert_eq!(both.listed_gpus(), [whole, shared].into());
    let [first, second] = instances.map(|pod| pod.probe());
    assert_eq!((first.len(), second.len()), (1, 1));
    assert_ne!(first[0].uuid, second[0].uuid);
}
