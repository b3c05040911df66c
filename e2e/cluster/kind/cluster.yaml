# The cluster of `make e2e-kind`. The script `boot` fills in the address, and adds the nodes.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
featureGates:
  # On by default from 1.36, and stricter about how a claim is allocated.
  DRADeviceBindingConditions: true
networking:
  # Where the relay from the host leads.
  apiServerAddress: API_ADDRESS
  apiServerPort: 443
  # kindnet and CoreDNS are to be had only as images.
  disableDefaultCNI: true
kubeadmConfigPatches:
- |
  kind: InitConfiguration
  skipPhases: [preflight, addon/coredns]
- |
  kind: ClusterConfiguration
  imageRepository: localhost
  # kubeadm picks etcd's flags by this.
  etcd: {local: {imageTag: 3.5.16}}
  apiServer: {certSANs: [127.0.0.1]}
  # On a busy host they would lose their leases.
  controllerManager: {extraArgs: {leader-elect: "false", kube-api-qps: "2000", kube-api-burst: "2000"}}
  scheduler: {extraArgs: {leader-elect: "false", kube-api-qps: "2000", kube-api-burst: "2000"}}
- |
  kind: KubeletConfiguration
  featureGates: {ResourceHealthStatus: true}
  # The nodes have no systemd.
  cgroupDriver: cgroupfs
  cgroupRoot: /
  # Lowering the score takes CAP_SYS_RESOURCE, which root lacks in some sandboxes.
  oomScoreAdj: 0
- |
  kind: KubeProxyConfiguration
  oomScoreAdj: 0
nodes:
