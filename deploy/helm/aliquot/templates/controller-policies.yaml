{{- if .Values.security.nodePolicies }}
# RBAC cannot narrow a right to some of an object's fields, or to one driver's slices.
{{- range list "nodes" "slices" }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-controller-{{ . }}
spec:
  policyName: aliquot-controller-{{ . }}
  validationActions: [Deny]
---
{{- end }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-controller-nodes
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
  - name: from-the-controller
    expression: >-
      request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:aliquot-controller"
  variables:
  - name: before
    expression: oldObject.metadata.?annotations.orValue({})
  - name: after
    expression: object.metadata.?annotations.orValue({})
  - name: managed
    expression: variables.before[?"aliquot.dev/managed-annotations"].orValue("").split(",")
  - name: changed
    expression: >-
      (variables.before.filter(key, !(key in variables.after)) +
        variables.after.filter(key, variables.before[?key] != variables.after[?key]))
      .filter(key, key != "aliquot.dev/managed-annotations")
  validations:
  - expression: >-
      object.?spec == oldObject.?spec &&
      object.metadata.?labels == oldObject.metadata.?labels &&
      object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
      object.metadata.?finalizers == oldObject.metadata.?finalizers &&
      variables.changed.all(key,
        key in ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"])
    message: Aliquot's controller may change only the annotations that keep autoscalers from a node
  - expression: >-
      (variables.changed + variables.after[?"aliquot.dev/managed-annotations"].orValue("").split(","))
      .all(key, !(key in variables.before) || key in variables.managed)
    message: Aliquot's controller may change no annotation that another has set
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-controller-slices
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, DELETE]}
  matchConditions:
  - name: from-the-controller
    expression: >-
      request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:aliquot-controller"
  validations:
  - expression: >-
      object == null
        ? oldObject.spec.driver == "gpu.aliquot.dev"
        : object.spec.driver == "gpu.aliquot.dev" && dyn(object.spec).?devices.orValue(null) == null
    message: Aliquot's controller may write only its own driver's slices, with no devices
{{- end }}
