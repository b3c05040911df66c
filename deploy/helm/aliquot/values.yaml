image:
  # Where you pushed the image of a release, or of `make image`.
  repository: localhost/aliquot
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Each node's NVIDIA driver is found by itself, whether the host, the GPU Operator or GKE installed
# it. If yours is somewhere else, name that directory, and it is searched first.
driverRoot: ""

# error, warn, info, debug or trace.
logLevel: info

defaultClass:
  # The catalog entry of the DeviceClass gpu.aliquot.dev, which reaches every GPU. To keep tenants
  # to your own classes, add aliquot.dev/entitlement. See docs/tenants.md.
  annotations:
    aliquot.dev/display-name: Any GPU
    aliquot.dev/description: A whole GPU, or the share of one that your claim asks for.

controller:
  # One leads; any others stand by.
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  tolerations: []

admission:
  # Without the webhook there is no short form and no dialect, and before Kubernetes 1.36 a claim's
  # capacity.requests is dropped.
  enabled: true
  # The kubelet's port number, which the firewalls of managed control planes let through.
  port: 10250
  # Other drivers' DeviceClasses whose claims have capacity.requests.memory, and so must not depend on
  # the webhook. The controller adds every such class that it sees.
  otherClasses: []

# Merged into dialects.yaml, such as {volcano: {memoryUnit: 10Mi}}. See docs/admission.md.
dialects: {}

kubeletPlugin:
  resources:
    requests: {cpu: 10m, memory: 48Mi}
  # The kubelet's --root-dir.
  kubeletRoot: /var/lib/kubelet
  # A directory from which the container runtime reads CDI specs.
  cdiDir: /var/run/cdi

health:
  # XIDs that say nothing against a GPU, beside the built-in ones.
  ignoredXids: []
  # XIDs that make a GPU unhealthy, even if they are ignored by default.
  fatalXids: []
  # How long a GPU must be free of errors before it takes claims again. Each relapse doubles it.
  recoverySeconds: 30

mps:
  # How long a daemon outlives its last claim, in case another follows.
  lingerSeconds: 10
  # A Handlebars template to use in place of templates/mps-daemon.yaml.hbs:
  #   helm upgrade ... --set-file mps.template=my-daemon.yaml.hbs
  template: ""

# See docs/security.md.
security:
  # Admission policies that keep each node's plugin to its own ledger and MPS daemons, and the
  # controller to its own annotations on nodes and its own ResourceSlices.
  nodePolicies: true
  # The metrics and usage port asks for a token. This also limits who can connect to it.
  networkPolicy:
    enabled: false
    # Who may: NetworkPolicy peers for Prometheus, and for the API server's proxy.
    from: []

# See docs/metrics.md. The first two need the Prometheus Operator's CRDs, and whatever labels your
# Prometheus selects by, such as {release: kube-prometheus-stack}.
monitoring:
  podMonitor:
    enabled: false
    labels: {}
    interval: 30s
  alerts:
    enabled: false
    labels: {}
  # A ConfigMap for Grafana's sidecar to load.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}
    # The release's if empty.
    namespace: ""
