{{/*
The entries that turn a new pod's limits into a claim. Takes root and takesCopies, which sends copies of
admitted pods to the first entry. No later one could tell a copy from a pod that has just been admitted.
With validates, they refuse a pod that still has such limits instead.
*/}}
{{- define "aliquot.podWebhooks" -}}
{{- $dialects := include "aliquot.dialects" .root | fromJson }}
{{- $foreign := omit $dialects "aliquot" }}
{{- $path := ternary "/late-limits/" "/pods/" (hasKey . "validates") }}
{{- $label := "aliquot.dev/dialect" }}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]` -}}
{{ include "aliquot.webhook" (dict "root" $.root "name" "short-form" "path" (print $path "aliquot") "onFailure" "Fail") }}
  {{- if not $.validates }}
  reinvocationPolicy: IfNeeded
  {{- end }}
  rules: {{ $newPods }}
  matchConditions:
  - name: asks-for-gpus
    expression: |-
      {{- if .takesCopies }}
      object.spec.?resourceClaims.orValue([]).exists(claim, claim.name == "aliquot-limits") ||
      {{- end }}
      {{- include "aliquot.asksIn" (list $dialects.aliquot (dict "prefix" "aliquot.dev/" "count" "deviceclass.resource.kubernetes.io/gpu.aliquot.dev")) | nindent 6 }}

# Two entries for each dialect, and two that refuse a misspelt label. A pod's label beats its namespace's.
{{- range $name := append (keys $foreign | sortAlpha) "unknown" }}
{{- $chosen := list (dict "key" $label "operator" "In" "values" (list $name)) }}
{{- $spoken := list (get $foreign $name) }}
{{- if eq $name "unknown" }}
{{- $known := append (keys $dialects | sortAlpha) "none" }}
{{- $chosen = list (dict "key" $label "operator" "Exists") (dict "key" $label "operator" "NotIn" "values" $known) }}
{{- $spoken = list }}
{{- range keys $foreign | sortAlpha }}{{ $spoken = append $spoken (get $foreign .) }}{{ end }}
{{- end }}
{{- range $by := list "pod" "namespace" }}
{{ include "aliquot.webhook" (dict "root" $.root "name" (print $name "." $by) "path" (print $path $name) "onFailure" "Fail") }}
  {{- if not $.validates }}
  reinvocationPolicy: IfNeeded
  {{- end }}
  rules: {{ $newPods }}
  {{- if eq $by "pod" }}
  objectSelector: {matchExpressions: {{ toJson $chosen }}}
  {{- else }}
  namespaceSelector: {matchExpressions: {{ toJson $chosen }}}
  objectSelector: {matchExpressions: [{key: {{ $label }}, operator: DoesNotExist}]}
  {{- end }}
  matchConditions:
  - name: asks-for-gpus
    expression: |-
      {{- include "aliquot.asksIn" $spoken | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}

{{/*
The entries for pods that may ask for a class as an extended resource. A match condition cannot read a DeviceClass,
so these get other drivers' pods too, which must not depend on the webhook. The controller finds those that it missed.
*/}}
{{- define "aliquot.classWebhooks" -}}
{{- $newPods := `[{apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}]` }}
{{- $notOptedOut := `{matchExpressions: [{key: aliquot.dev/dialect, operator: NotIn, values: [none]}]}` -}}
{{ include "aliquot.webhook" (dict "root" . "name" "class-names" "path" "/class-names" "onFailure" "Ignore" "timeout" 2) }}
  rules: {{ $newPods }}
  matchConditions:
  - name: names-a-class
    expression: |-
      {{- include "aliquot.anyResource" `name.startsWith("deviceclass.resource.kubernetes.io/")` | nindent 6 }}
{{ include "aliquot.webhook" (dict "root" . "name" "extended-resources" "path" "/extended-resources" "onFailure" "Ignore" "timeout" 2) }}
  rules: {{ $newPods }}
  namespaceSelector: {{ $notOptedOut }}
  objectSelector: {{ $notOptedOut }}
  matchConditions:
  - name: asks-for-an-extended-resource
    expression: |-
      {{- include "aliquot.anyResource" `name.contains("/") && !name.contains("kubernetes.io/")` | nindent 6 }}
{{- end }}
