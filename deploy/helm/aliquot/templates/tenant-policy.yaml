# Some platforms let tenants label their own namespaces, and RBAC cannot tell one label from another.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: aliquot-tenant-labels
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE, UPDATE]
      # A write to either subresource can change labels too.
      resources: [namespaces, namespaces/status, namespaces/finalize]
  variables:
  - name: before
    expression: "oldObject == null ? {} : oldObject.metadata.?labels.orValue({})"
  - name: after
    expression: object.metadata.?labels.orValue({})
  - name: changed
    expression: >-
      variables.after.filter(k, !(k in variables.before) || variables.before[k] != variables.after[k])
      + variables.before.filter(k, !(k in variables.after))
  validations:
  - expression: >-
      !variables.changed.exists(k, k == 'aliquot.dev/parent' || k.startsWith('entitlement.aliquot.dev/'))
      || authorizer.group('aliquot.dev').resource('gpubudgets').check('create').allowed()
    reason: Forbidden
    message: >-
      only those who may create GpuBudgets in all namespaces may set, change or remove the labels
      aliquot.dev/parent and entitlement.aliquot.dev/*
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: aliquot-tenant-labels
spec:
  policyName: aliquot-tenant-labels
  validationActions: [Deny]
