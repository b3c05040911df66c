# Timing is left at its defaults, because pod start is benchmarked on these nodes.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: {enabled: false}
  webhook: {enabled: true}
  x509: {clientCAFile: /etc/kubernetes/ca.crt}
authorization: {mode: Webhook}
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/kubelet.key
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
failSwapOn: false
failCgroupV1: false
makeIPTablesUtilChains: false
# Lowering the score takes CAP_SYS_RESOURCE, which root lacks in some sandboxes.
oomScoreAdj: 0
# There is no registry to get a collected image back from.
imageGCHighThresholdPercent: 100
# Nothing answers here, but without an address every pod gets a warning event.
clusterDNS: [10.96.0.10]
