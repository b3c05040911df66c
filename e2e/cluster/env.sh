# shellcheck shell=bash
# Sourced first by every script here: settings, paths and messages.
# Messages go to stderr, so that stdout belongs to the command a cluster is booted for.
set -euo pipefail
# kubectl and helm catch Ctrl-C, and bash would take that for an ordinary failure and carry on.
trap 'exit 130' INT

REPO=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
SCRIPTS=$REPO/e2e/cluster
CACHE_DIR=$(realpath -m "${CACHE_DIR:-$REPO/.cache}")
CLUSTER_DIR=$(realpath -m "${CLUSTER_DIR:-$REPO/.cluster}")
TOOLS=$(realpath -m "$CACHE_DIR/tools")
# Marks a directory as a cluster's. The supervisor locks it while it lives, so a stale pid misleads nobody.
LOCK=$CLUSTER_DIR/aliquot-cluster.lock

# A host's own GPUs can belong to only one node.
[[ ${GPU:=simulated} != real ]] || : "${NODES:=1}"
: "${NODES:=2}" "${GPUS:=8}" "${MODEL:=H100}" "${PROFILE:=release}" "${FEATURE_GATES:=}"
# On 1.34 a kubelet may list a shared claim's GPU twice, and an API server with this gate would then
# refuse the pod's status.
: "${KUBELET_GATES=ResourceHealthStatus=true}"
: "${RUNTIME_CONFIG:=}" "${API_QPS:=}" "${CONTROLLERS:=*}" "${FROM_DIST:=}"
[[ -z $FROM_DIST ]] || FROM_DIST=$(realpath -m "$FROM_DIST")
KUBERNETES_BIN=$(realpath -m "${KUBERNETES_BIN:-$TOOLS/bin}")

# The processor, as the kernel names it and as Debian and Kubernetes do.
MACHINE=$(uname -m)
ARCH=${MACHINE/x86_64/amd64}
ARCH=${ARCH/aarch64/arm64}

BINARIES=$(realpath -m "${CARGO_TARGET_DIR:-$REPO/target}")/$PROFILE
[[ $PROFILE != dev ]] || BINARIES=${BINARIES%dev}debug
IMAGES=$CACHE_DIR/images/$PROFILE

[[ $PATH == "$TOOLS/bin:"* ]] || PATH=$TOOLS/bin:$PATH
export REPO SCRIPTS CACHE_DIR CLUSTER_DIR TOOLS KUBERNETES_BIN BINARIES IMAGES MACHINE ARCH
export GPU NODES GPUS MODEL PROFILE FEATURE_GATES KUBELET_GATES RUNTIME_CONFIG API_QPS CONTROLLERS FROM_DIST

say() { echo "==> $*" >&2; }

# die PROBLEM [FIX]
die() {
  echo "error: $1" >&2
  [[ -z ${2:-} ]] || echo "  fix: $2" >&2
  exit 1
}

need() { command -v "$1" >/dev/null || die "$1 is not installed" "$2"; }

need_root() {
  ((EUID == 0)) || die "the local cluster needs root, to create namespaces and cgroups" \
    "sudo -E env \"PATH=\$PATH\" make ..."
}

node_names() { seq -f 'node-%g' "$NODES"; }

is_running() { [[ -e $LOCK ]] && ! flock --shared --nonblock "$LOCK" true; }

need_cluster() { is_running || die "no cluster is running in $CLUSTER_DIR" "make cluster"; }

# signal_control_plane SIGNAL PROGRAM. The program's id is one of the cluster's own PID namespace.
signal_control_plane() {
  nsenter --target "$(<"$CLUSTER_DIR/pids/init")" --pid bash -c "kill -$1 $(<"$CLUSTER_DIR/pids/$2")"
}

# Points kubectl and helm at a cluster, and keeps their cache out of the user's home.
use_kubeconfig() {
  KUBECONFIG=$(realpath -m "$1")
  export KUBECONFIG KUBECACHEDIR=$KUBECONFIG.cache
}

# swap_in NEW DIRECTORY: replaces a directory within an instant, since a running cluster may use it.
swap_in() {
  [[ ! -e $2 ]] || mv "$2" "$1.old"
  mv "$1" "$2"
  rm -rf "$1.old"
}

# wait_all PID...: unlike `wait`, fails if any of them did.
wait_all() {
  local pid status=0
  for pid; do wait "$pid" || status=$?; done
  return "$status"
}
