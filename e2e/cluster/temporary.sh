# shellcheck shell=bash
# A cluster that lasts only as long as the calling script.

# Points CLUSTER_DIR and KUBECONFIG at a new directory, for the caller to boot a cluster in.
use_temporary_cluster() {
  need_root
  mkdir -p "$CACHE_DIR/clusters"
  CLUSTER_DIR=$(mktemp -d "$CACHE_DIR/clusters/XXXXXX")
  export CLUSTER_OWNER=$$
  use_kubeconfig "$CLUSTER_DIR/kubeconfig"

  # With a trap, bash lets the running command end before it cleans up.
  trap 'exit 143' TERM HUP
  trap '"$SCRIPTS/down" --keep-logs' EXIT
}

discard_logs_on_exit() { trap '"$SCRIPTS/down"' EXIT; }
