# shellcheck shell=bash
# shellcheck disable=SC2034 # Used by the scripts that source this.
# The cluster's network. It has no link to the host's, so these addresses clash with nothing.
# The control plane's namespace is the router, with one veth pair to each node.

API_ADDRESS=10.87.0.1
SERVICE_SUBNET=10.96.0.0/16
# There is no kube-proxy: the API server itself holds the address of the `kubernetes` Service.
API_SERVICE_ADDRESS=10.96.0.1

router_address() { echo "10.87.${1#node-}.1"; }
node_address() { echo "10.87.${1#node-}.2"; }
pod_subnet() { echo "10.88.${1#node-}.0/24"; }
