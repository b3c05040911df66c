# shellcheck shell=bash
# Starting a cluster's supervisor and waiting for what it runs, for the local cluster and for kind alike.
source "$SCRIPTS/cgroups.sh"
source "$SCRIPTS/programs.sh"

# The cluster is removed when the caller exits, unless it has cleared the trap by then.
prepare_cluster_directory() {
  trap '"$SCRIPTS/down" --keep-logs' EXIT
  mkdir -p "$CLUSTER_DIR"
  chmod 700 "$CLUSTER_DIR"
  touch "$LOCK"
  echo "$PROFILE" >"$CLUSTER_DIR/profile"
  echo "$GPU" >"$CLUSTER_DIR/gpu"
  mkdir "$CLUSTER_DIR"/{bin,log,pids}
  link_programs "$CLUSTER_DIR/bin"
  plan_cgroups "aliquot-$(openssl rand -hex 4)" >"$CLUSTER_DIR/cgroups"
}

# start_supervisor [PROGRAM]
start_supervisor() {
  # The supervisor inherits the lock, so there is no moment when it runs unseen by `down`.
  # It gets a session of its own and none of the caller's environment, such as proxy settings.
  {
    flock 9
    env -i PATH="$PATH:/usr/sbin:/sbin" CACHE_DIR="$CACHE_DIR" CLUSTER_DIR="$CLUSTER_DIR" PROFILE="$PROFILE" \
      GPU="$GPU" NODES="$NODES" KUBERNETES_BIN="$KUBERNETES_BIN" RUNTIME_CONFIG="$RUNTIME_CONFIG" \
      FEATURE_GATES="$FEATURE_GATES" KUBELET_GATES="$KUBELET_GATES" API_QPS="$API_QPS" CONTROLLERS="$CONTROLLERS" \
      setsid "$SCRIPTS/supervise" "${CLUSTER_OWNER:-}" "$@" </dev/null &>"$CLUSTER_DIR/log/supervisor.log" &
    echo $! >"$CLUSTER_DIR/pids/supervisor"
  } 9>"$LOCK"
}

# await WHAT COMMAND...
await() {
  local what=$1 deadline=$((SECONDS + ${BOOT_TIMEOUT:-120}))
  shift
  until "$@" &>/dev/null; do
    if ! is_running || ((SECONDS > deadline)); then
      tail -n 5 "$CLUSTER_DIR"/log/{,*/}*.log >&2 2>/dev/null || true
      die "gave up waiting for $what"
    fi
    sleep 0.2
  done
}

relay_address() { grep -m1 'listening on' "$CLUSTER_DIR/log/relay.log" | grep -oE '127\.0\.0\.1:[0-9]+'; }

# A node keeps a taint for a moment after it has become Ready.
nodes_take_pods() {
  kubectl get nodes --output go-template='{{range .items}}{{if not .spec.taints}}x{{end}}{{end}}' |
    grep -qE "^x{$NODES}$"
}
