# shellcheck shell=bash
# Installing the simulator and Aliquot in the cluster that KUBECONFIG names.
source "$REPO/deploy/release/names.sh"

TIMEOUT=180

# Deals GPUS cards to the models in turn: 3 and "H100,T4" give "H100:2,T4:1".
gpus_by_model() {
  local models i counts=()
  IFS=, read -ra models <<<"$MODEL"
  for ((i = 0; i < ${#models[@]} && i < GPUS; i++)); do
    counts+=("${models[i]}:$(((GPUS - i - 1) / ${#models[@]} + 1))")
  done
  (IFS=, && echo "${counts[*]}")
}

# apply_chart RELEASE NAMESPACE CHART OPTION...: keeps the values of an earlier call.
apply_chart() {
  helm upgrade --install "$1" "$3" --namespace "$2" --create-namespace \
    --reset-then-reuse-values --force-conflicts "${@:4}" >/dev/null
}

apply_simulator() { apply_chart nvidia-simulator nvidia-simulator "$REPO/e2e/simulator/chart" "$@"; }

apply_aliquot() {
  local chart=("$REPO/deploy/helm/aliquot" --set image.tag=dev)
  [[ -z $FROM_DIST ]] || chart=("$FROM_DIST/$CHART_ARCHIVE")
  apply_chart aliquot aliquot-system "${chart[@]}" --set health.recoverySeconds=2 "$@"
}

# chart_workloads NAMESPACE OPTION...: leaves out the MPS daemons, which are the plugin's.
chart_workloads() {
  kubectl get daemonsets,deployments --selector app.kubernetes.io/managed-by=Helm --namespace "$@"
}

# Replaces all pods at once, which is quicker than a rollout.
restart_pods() {
  local selectors selector jobs=()
  # shellcheck disable=SC2016 # Go's variables.
  selectors=$(chart_workloads "$1" --output go-template='
    {{- range .items}}{{range $k, $v := .spec.selector.matchLabels}}{{$k}}={{$v}},{{end}} {{end}}')
  for selector in $selectors; do
    kubectl delete pods --namespace "$1" --selector "${selector%,}" --grace-period 5 >/dev/null &
    jobs+=($!)
  done
  wait_all "${jobs[@]}"
}

# give_up NAMESPACE PROBLEM
give_up() {
  local pod
  kubectl get pods --namespace "$1" --output wide >&2 || true
  kubectl get events --namespace "$1" --field-selector type=Warning >&2 || true
  for pod in $(kubectl get pods --namespace "$1" --output name); do
    kubectl logs --namespace "$1" "$pod" --all-containers --prefix --tail 15 >&2 || true
  done
  die "$2"
}

await_pods() {
  local workloads workload
  workloads=$(chart_workloads "$1" --output name)
  for workload in $workloads; do
    kubectl rollout status --namespace "$1" "$workload" --timeout ${TIMEOUT}s >/dev/null ||
      give_up "$1" "$workload did not become ready"
  done
}

await_gpus() {
  local nodes node deadline=$((SECONDS + TIMEOUT))
  nodes=$(kubectl get nodes --selector aliquot.dev/enabled=true --output jsonpath='{.items[*].metadata.name}')
  for node in $nodes; do
    until kubectl get nodeallocationstates.aliquot.dev "$node" --output jsonpath='{.status.gpus[0]}' 2>/dev/null |
      grep . >/dev/null; do
      ((SECONDS < deadline)) || give_up aliquot-system "$node has published no GPUs: $(
        kubectl get nodeallocationstates.aliquot.dev "$node" --output jsonpath='{.status.problem}')"
      sleep 0.2
    done
  done
}
