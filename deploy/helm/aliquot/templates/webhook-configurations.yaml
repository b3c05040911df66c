{{- if .Values.admission.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "aliquot.webhookConfiguration" "aliquot-webhook" }}
webhooks:
{{ include "aliquot.podWebhooks" (dict "root" $ "takesCopies" true) }}

# Without this, the API server refuses the update as a change to the pod's resources.
{{ include "aliquot.webhook" (dict "root" $ "name" "reapplied-pods" "path" "/reapplied-pods" "onFailure" "Ignore") }}
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}]
  objectSelector: {matchExpressions: [{key: aliquot.dev/admitted, operator: Exists}]}
  matchConditions:
  - name: new-spec
    expression: object.spec != oldObject.spec

# Kueue copies a plain pod into its Workload, and would never admit the claim that stands for the pod's limits.
{{ include "aliquot.webhook" (dict "root" $ "name" "kueue-workloads" "path" "/kueue-workloads" "onFailure" "Fail") }}
  rules: [{apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], resources: [workloads], operations: [CREATE, UPDATE]}]
  matchConditions:
  - name: new-pod-sets
    expression: oldObject == null || object.?spec.?podSets != oldObject.?spec.?podSets
  - name: has-admitted-pod
    expression: |-
      object.?spec.?podSets.orValue([]).exists(set,
        set.?template.?spec.?resourceClaims.orValue([]).exists(claim, claim.?name.orValue("") == "aliquot-limits"))

# Kubernetes would check these bounds after a pod's limits are gone. One that stays refuses such pods.
{{- range $name, $dialect := include "aliquot.dialects" $ | fromJson }}
{{ include "aliquot.webhook" (dict "root" $ "name" (print $name ".limit-ranges") "path" (print "/limit-ranges/" $name) "onFailure" "Ignore") }}
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [limitranges], operations: [CREATE, UPDATE]}]
  {{- if ne $name "aliquot" }}
  namespaceSelector: {matchLabels: {aliquot.dev/dialect: {{ quote $name }}}}
  {{- end }}
  matchConditions:
  - name: bounds-an-extended-resource
    expression: |-
      dyn(object.spec.limits) != null && object.spec.limits.exists(item,
        [item.?min.orValue({}), item.?maxLimitRequestRatio.orValue({})].exists(bounds,
          bounds.exists(name, name.contains("/"))))
{{- end }}

# A match condition cannot read a DeviceClass. What could be a size for one of ours must wait for the
# webhook; any other capacity is sent only so that it can be refused on a class of ours.
{{- $otherClass := printf "want.?deviceClassName.orValue('') in %s" (toJson .Values.admission.otherClasses) }}
{{- $size := "(name in ['memory', 'gpu.aliquot.dev/memory'] || want.?deviceClassName.orValue('') == 'gpu.aliquot.dev')" }}
{{- range $onFailure, $entry := dict "Fail" (list "sizes" $size) "Ignore" (list "capacities" (print "!" $size)) }}
{{ include "aliquot.webhook" (dict "root" $ "name" (first $entry) "path" "/capacity" "onFailure" $onFailure) }}
  reinvocationPolicy: IfNeeded
  {{- include "aliquot.writtenClaims" $ | nindent 2 }}
  - name: requests-capacity
    expression: |-
      {{- include "aliquot.anyCapacity" (printf "%s && !(%s)" (last $entry) $otherClass) | nindent 6 }}
{{- end }}

# Only a mutating webhook sees the fields that the API server drops while their feature gate is off.
{{- $notesAdminAccess := `"aliquot.dev/admin-access" in object.metadata.?annotations.orValue({})` }}
{{ include "aliquot.webhook" (dict "root" $ "name" "gated-claims" "path" "/gated-claims" "onFailure" "Ignore") }}
  reinvocationPolicy: IfNeeded
  {{- include "aliquot.writtenClaims" $ | nindent 2 }}
  - name: has-gated-field
    expression: |-
      {{ $notesAdminAccess }} ||
      {{ include "aliquot.devices" "constraints" }}[0].exists(c, has(c.matchAttribute) && has(c.distinctAttribute)) ||
      {{- include "aliquot.anyRequest" "has(want.adminAccess) || has(want.derivedAttributes)" | nindent 6 }}

# A class's extendedResourceName must wait for the webhook, which keeps it in an annotation. That is only checked.
{{- $field := list "gated-classes" "spec.?extendedResourceName" }}
{{- $note := list "class-annotations" `metadata.?annotations[?"aliquot.dev/extended-resource-name"]` }}
{{- range $onFailure, $entry := dict "Fail" $field "Ignore" $note }}
{{ include "aliquot.webhook" (dict "root" $ "name" (first $entry) "path" "/gated-classes" "onFailure" $onFailure) }}
  rules: [{apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [deviceclasses], operations: [CREATE, UPDATE]}]
  matchConditions:
  - name: may-be-ours
    expression: object.spec.?selectors.orValue([]).exists(s, s.?cel.?expression.orValue("").contains("gpu.aliquot.dev"))
  - name: has-new-name
    expression: |-
      object.{{ last $entry }}.orValue("") != (oldObject == null ? "" : oldObject.{{ last $entry }}.orValue(""))
{{- end }}
---
# Configurations run in the order of their names, and one that a pod did not match is never tried again.
# This one takes the limits that other webhooks have added.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
{{ include "aliquot.webhookConfiguration" "zz-aliquot-webhook" }}
webhooks:
{{ include "aliquot.podWebhooks" (dict "root" $ "takesCopies" false) }}
{{ include "aliquot.classWebhooks" $ }}
---
# A claim or a class that gets past these while the webhook is down is refused by the controller, for the same reason.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
{{ include "aliquot.webhookConfiguration" "aliquot-webhook" }}
webhooks:
{{- $isOurs := `exists(config, config.?opaque.?driver.orValue("") == "gpu.aliquot.dev" || config.?opaque.?parameters.?apiVersion.orValue("") == "aliquot.dev/v1alpha1")` }}
{{ include "aliquot.webhook" (dict "root" $ "name" "claims" "path" "/claims" "onFailure" "Ignore") }}
  {{- include "aliquot.writtenClaims" $ | nindent 2 }}
  - name: has-gpu-config-or-admin-access
    expression: |-
      {{ $notesAdminAccess }} ||
      {{ include "aliquot.devices" "config" }}[0].{{ $isOurs }}
{{ include "aliquot.webhook" (dict "root" $ "name" "classes" "path" "/classes" "onFailure" "Ignore") }}
  {{- include "aliquot.written" (list "resource.k8s.io" "v1" "deviceclasses") | nindent 2 }}
  - name: has-gpu-config
    expression: |-
      object.spec.?config.orValue([]).{{ $isOurs }}
{{ include "aliquot.webhook" (dict "root" $ "name" "joiners" "path" "/joiners" "onFailure" "Ignore") }}
  rules: [{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}]
  matchConditions:
  # Other pods can have a pod's claims allocated while a scheduling gate holds it back.
  - name: is-new-or-loses-its-last-gate
    expression: |-
      request.operation == 'CREATE' ||
      (size(oldObject.spec.?schedulingGates.orValue([])) > 0 && size(object.spec.?schedulingGates.orValue([])) == 0)
  - name: names-several-claims
    expression: size(object.spec.?resourceClaims.orValue([]).filter(claim, has(claim.resourceClaimName))) > 1
{{ include "aliquot.webhook" (dict "root" $ "name" "budgets" "path" "/budgets" "onFailure" "Ignore") }}
  {{- include "aliquot.written" (list "aliquot.dev" "v1alpha1" "gpubudgets") | nindent 2 }}

# Only the webhook checks a new size against LimitRanges, so it must answer. Removing an annotation needs no review.
{{ include "aliquot.webhook" (dict "root" $ "name" "resizes" "path" "/resizes" "onFailure" "Fail") }}
  rules: [{apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE, UPDATE]}]
  matchConditions:
  - name: has-new-size
    expression: |-
      ["aliquot.dev/memory", "aliquot.dev/compute"].exists(key,
        (key in object.metadata.?annotations.orValue({}) &&
          (oldObject == null || object.metadata.annotations[?key] != oldObject.metadata.?annotations[?key])) ||
        (oldObject == null && key in object.spec.?metadata.?annotations.orValue({})))

# Limits that a webhook added after the last of ours would keep their pod pending for ever.
{{ include "aliquot.podWebhooks" (dict "root" $ "validates" true) }}
{{- end }}
