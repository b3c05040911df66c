# shellcheck shell=bash
# What both demos are made of.
set -euo pipefail
: "${KUBECONFIG:?names no cluster; run make demo}"

NAMESPACE=aliquot-demo
TIMEOUT=120

bold='' plain=''
[[ ! -t 1 || -n ${NO_COLOR:-} ]] || bold=$'\e[1m' plain=$'\e[0m'

step() { printf '\n%s%s%s\n\n' "$bold" "$1" "$plain"; }

# Lines up tab-separated columns.
table() {
  awk -F '\t' '
    { for (i = 1; i <= NF; i++) { cell[NR, i] = $i; if (length($i) > width[i]) width[i] = length($i) } }
    END {
      for (row = 1; row <= NR; row++) {
        for (i = 1; i < NF; i++) printf "  %-" width[i] "s ", cell[row, i]
        print "  " cell[row, NF]
      }
    }'
}

k() { kubectl --namespace "$NAMESPACE" "$@"; }

# await WHAT COMMAND...
await() {
  local deadline=$((SECONDS + TIMEOUT))
  until "${@:2}" &>/dev/null; do
    if ((SECONDS > deadline)); then
      echo "error: gave up waiting for $1" >&2
      k events >&2
      exit 1
    fi
    sleep 0.3
  done
}

# template NAME REQUEST CONFIG
template() {
  k create --filename - >/dev/null <<YAML
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: $1}
spec:
  spec:
    devices:
      requests: [{name: gpu, exactly: {deviceClassName: gpu.aliquot.dev, $2}}]
      config:
      - opaque:
          driver: gpu.aliquot.dev
          parameters: {apiVersion: aliquot.dev/v1alpha1, kind: GpuConfig, $3}
YAML
}

# pod NAME TEMPLATE [OPTION]: the pod prints what CUDA shows it, and stays.
pod() {
  k create --filename - >/dev/null <<YAML
apiVersion: v1
kind: Pod
metadata: {name: $1}
spec:
  nodeSelector: {kubernetes.io/hostname: $node}
  resourceClaims: [{name: gpu, resourceClaimTemplateName: $2}]
  containers:
  - name: main
    image: localhost/aliquot-demo:dev
    command: [cuda-probe, --hold, ${3:-}]
    resources: {claims: [{name: gpu}]}
YAML
}

has_output() { [[ -n $(k logs "$1") ]]; }

await_output() {
  local pod
  for pod; do await "pod $pod to start" has_output "$pod"; done
}

# field NAME JSON: its first value.
field() { [[ $2 =~ \"$1\":\"?([^\",\}]*) ]] && echo "${BASH_REMATCH[1]}"; }

ledger() { kubectl get nodeallocationstate "$node" --output go-template="$1"; }

indent() { sed 's/^./  &/'; }

is_settled() { [[ $(kubectl aliquot inspect "$node") != *'not prepared'* ]]; }

create_namespace() {
  kubectl create namespace "$NAMESPACE" >/dev/null
  trap 'kubectl delete namespace "$NAMESPACE" --wait=false >/dev/null' EXIT
  await "the namespace's ServiceAccount" k get serviceaccount default
}

show_holders() {
  await "the claims to be prepared" is_settled
  kubectl aliquot inspect -d "$node" | indent
}

# show_wait POD
show_wait() {
  k wait "pod/$1" --for condition=aliquot.dev/GPUsAllocated=False --timeout "${TIMEOUT}s" >/dev/null
  kubectl aliquot explain "$1" --namespace "$NAMESPACE" | indent
}

# surveys_as SURVEY. Each demo has its own survey of what claims change on the node.
surveys_as() { [[ $(survey) == "$1" ]]; }

# leave BEFORE DURING: deletes the pods, and shows the node's surveys side by side.
leave() {
  k delete pods --all >/dev/null
  await "$node to be as it was found" surveys_as "$1"
  {
    printf '\tBEFORE\tDURING\tAFTER\n'
    paste <(echo "$1") <(cut -f 2 <<<"$2") <(survey | cut -f 2)
  } | table
  echo
}

node=$(kubectl get nodes --selector aliquot.dev/enabled=true --output jsonpath='{.items[0].metadata.name}')
