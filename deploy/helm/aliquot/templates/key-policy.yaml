# Nothing would read a misspelt key, or a label that should be an annotation, so it would limit nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-known-keys
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
    - {apiGroups: [""], apiVersions: [v1], resources: [namespaces, nodes], operations: [CREATE, UPDATE]}
    - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [deviceclasses], operations: [CREATE, UPDATE]}
  variables:
  - name: known
    expression: >-
      {
        'namespaces': ['label aliquot.dev/parent', 'label aliquot.dev/dialect'],
        'deviceclasses': ['annotation aliquot.dev/display-name', 'annotation aliquot.dev/description',
          'annotation aliquot.dev/max-per-pod', 'annotation aliquot.dev/entitlement', 'annotation aliquot.dev/namespace',
          'annotation aliquot.dev/extended-resource-name'],
        'nodes': ['label aliquot.dev/enabled', 'annotation aliquot.dev/cordoned-gpus',
          'annotation aliquot.dev/strategies', 'annotation aliquot.dev/reserved-memory',
          'annotation aliquot.dev/managed-annotations']
      }[request.resource.resource]
  # A key that is there already must not stop other changes to its object.
  - name: unknown
    expression: >-
      (
        {{- range $at, $kind := list "label" "annotation" }}
        {{ if $at }}+ {{ end }}object.metadata.?{{ $kind }}s.orValue({})
          .filter(key, key.startsWith('aliquot.dev/')
            && (oldObject == null || !(key in oldObject.metadata.?{{ $kind }}s.orValue({}))))
          .map(key, '{{ $kind }} ' + key)
        {{- end }}
      ).filter(key, !(key in variables.known))
  validations:
  - expression: size(variables.unknown) == 0
    messageExpression: >-
      'Aliquot reads no ' + variables.unknown[0] + ' here, only ' + variables.known.join(', ')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-known-keys
spec:
  policyName: aliquot-known-keys
  validationActions: [Deny]
  matchResources:
    resourceRules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: [namespaces, deviceclasses], operations: ["*"]}
---
# Kubelets, autoscalers and other operators write nodes, and one key must not stop the rest of such a write.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-known-node-keys
spec:
  policyName: aliquot-known-keys
  validationActions: [Warn]
  matchResources:
    resourceRules:
    - {apiGroups: ["*"], apiVersions: ["*"], resources: [nodes], operations: ["*"]}
