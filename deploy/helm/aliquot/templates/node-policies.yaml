{{- if .Values.security.nodePolicies }}
# Every plugin has the same account, and RBAC cannot tell nodes apart. These keep each to its own.
{{ include "aliquot.nodePolicy" (dict "root" . "name" "aliquot-node-ledger" "rule"
  `{apiGroups: [aliquot.dev], apiVersions: ["*"], resources: [nodeallocationstates/status], operations: [UPDATE]}`) }}
  - name: gpus
    expression: object.?status.?gpus.orValue([])
  - name: profiles
    expression: object.?status.?migProfiles.orValue({})
  validations:
  - expression: object.metadata.name == variables.node
    message: a node may write only its own ledger
  # The controller works through these for every tenant, and selectors pay for the length of names.
  - expression: >-
      size(variables.gpus) <= 64 && variables.gpus.all(gpu,
        size(gpu.?nvlinkPeers.orValue([])) <= 64 &&
        size(gpu.?mig.?instances.orValue([])) + size(gpu.?mig.?unusableInstances.orValue([])) <= 16 &&
        [gpu.uuid, gpu.productName, gpu.brand, gpu.architecture, gpu.cudaComputeCapability, gpu.pciBusId,
          gpu.?pcieRoot.orValue("")].all(text, size(text) <= 128)) &&
      [object.?status.?driver.?version, object.?status.?driver.?cudaVersion].all(text, size(text.orValue("")) <= 128) &&
      size(variables.profiles) <= 64 && variables.profiles.all(model,
        size(variables.profiles[model]) <= 32 && variables.profiles[model].all(profile,
          size(profile.name) <= 128 && size(profile.starts) <= 16))
    message: a node may report at most 64 GPUs, 32 MIG profiles for each, and names of 128 characters
---
{{ include "aliquot.nodePolicy" (dict "root" . "name" "aliquot-node-events" "rule"
  `{apiGroups: [events.k8s.io], apiVersions: [v1], resources: [events], operations: [CREATE]}`) }}
  validations:
  - expression: >-
      object.reportingController == "aliquot.dev/kubelet-plugin" && object.reportingInstance == variables.node
    message: a node may record events only in its own name
  - expression: >-
      object.regarding.kind == "Pod" || object.regarding.kind == "Node" && object.regarding.name == variables.node
    message: a node may record events only about itself and about pods
---
{{ include "aliquot.nodePolicy" (dict "root" . "name" "aliquot-node-daemon-removal" "rule"
  `{apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [DELETE]}`) }}
  validations:
  # No more than this, so that a daemon made under another template or release can go.
  - expression: >-
      oldObject.metadata.name.startsWith("aliquot-mps-") &&
      oldObject.spec.template.spec.?nodeName.orValue("") == variables.node
    message: a node may delete only its own MPS daemons
---
# The pod is root on its node, which the plugin is already. What it must not be is a way to more: a
# kubelet may read whatever its pods refer to.
{{ include "aliquot.nodePolicy" (dict "root" . "name" "aliquot-node-daemons" "rule"
  `{apiGroups: [apps], apiVersions: [v1], resources: [deployments], operations: [CREATE]}`) }}
  - name: id
    expression: object.metadata.name.replace("aliquot-mps-", "", 1)
  - name: pod
    expression: object.spec.template.spec
  - name: metadata
    expression: object.spec.template.metadata
  - name: containers
    expression: variables.pod.containers + variables.pod.?initContainers.orValue([])
  - name: labels
    expression: >-
      {"app.kubernetes.io/name": "aliquot", "app.kubernetes.io/component": "mps-daemon", "aliquot.dev/mps-daemon": string(variables.id)}
  # The words of an admin's template. Further labels and annotations must be made of them.
  - name: words
    expression: >-
      [""] + {{ regexFindAll "[A-Za-z0-9./_-]+" .Values.mps.template -1 | default list | uniq | toJson }}
  validations:
  - expression: object.metadata.name.matches("^aliquot-mps-[0-9a-f]{12}$")
    message: an MPS daemon's name is aliquot-mps- and its ID
  - expression: variables.pod.?nodeName.orValue("") == variables.node
    message: a node may create MPS daemons only on itself
  - expression: object.spec.replicas == 1
    message: an MPS daemon has one replica
  - expression: >-
      !has(object.spec.selector.matchExpressions) &&
      object.spec.selector.?matchLabels[?"aliquot.dev/mps-daemon"].orValue("") == variables.id
    message: an MPS daemon selects its pod by its own ID
  - expression: >-
      variables.metadata.labels.all(key, key in variables.labels
        ? variables.metadata.labels[key] == variables.labels[key]
        : key in variables.words && variables.metadata.labels[key] in variables.words + [variables.id, variables.node]) &&
      variables.metadata.?annotations.orValue({}).all(key,
        key in variables.words || key.startsWith("cluster-autoscaler.kubernetes.io/"))
    message: an MPS daemon's pod has only the labels and annotations that its template spells out
  - expression: >-
      !has(object.metadata.finalizers) && !has(variables.metadata.finalizers) &&
      object.metadata.?ownerReferences.orValue([]).all(owner, owner.kind == "Node" && owner.name == variables.node)
    message: an MPS daemon has no finalizer, and no owner but its node
  - expression: >-
      variables.pod.?serviceAccountName.orValue("") == "aliquot-mps-daemon" &&
      !variables.pod.?automountServiceAccountToken.orValue(false)
    message: an MPS daemon runs as aliquot-mps-daemon, with no token
  - expression: >-
      variables.pod.?imagePullSecrets.orValue([]).all(secret,
        secret.?name.orValue("") in [""] + {{ .Values.image.pullSecrets | default list | toJson }})
    message: an MPS daemon has no pull secrets but the chart's image.pullSecrets
  - expression: >-
      variables.pod.?volumes.orValue([]).all(volume, has(volume.hostPath) || has(volume.emptyDir) || has(volume.downwardAPI))
    message: an MPS daemon's volumes are of type hostPath, emptyDir or downwardAPI
  - expression: >-
      variables.containers.all(container, !has(container.envFrom) && container.?env.orValue([]).all(variable,
        !has(variable.valueFrom) || has(variable.valueFrom.fieldRef) || has(variable.valueFrom.resourceFieldRef)))
    message: an MPS daemon's variables come from no Secret or ConfigMap
  - expression: >-
      !has(variables.pod.resourceClaims) && variables.containers.all(container,
        [container.?resources.?requests, container.?resources.?limits].all(amounts,
          amounts.orValue({}).all(name, name in ["cpu", "memory", "ephemeral-storage"])))
    message: an MPS daemon has no claims and no extended resources
  # A pod's anti-affinity keeps other pods out of its whole zone.
  - expression: >-
      !has(variables.pod.affinity)
    message: an MPS daemon has no affinity
{{- end }}
