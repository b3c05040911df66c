{{/* Every dialect, as JSON. */}}
{{- define "aliquot.dialects" -}}
{{ mergeOverwrite (.Files.Get "dialects.yaml" | fromYaml) (deepCopy .Values.dialects) | toJson }}
{{- end }}

{{/* What all entries have. The controller adds the caBundle. Takes root, name, path and onFailure. */}}
{{- define "aliquot.webhook" -}}
- name: {{ print .name ".aliquot.dev" | quote }}
  clientConfig:
    service:
      namespace: {{ quote .root.Release.Namespace }}
      name: aliquot-webhook
      path: {{ quote .path }}
  failurePolicy: {{ .onFailure }}
  admissionReviewVersions: [v1]
  sideEffects: None
  timeoutSeconds: 5
{{- end }}

{{/*
CEL: a container asks for a resource of one of these dialects, or for one that starts with a `prefix`.
Limits have been copied to requests by then. The object has not been validated yet, so any list may be null.
*/}}
{{- define "aliquot.asksIn" -}}
{{- $names := list }}
{{- $prefixes := list }}
{{- range . }}
{{- $names = concat $names (list .count .memory .memoryPercentage .compute) (.ignored | default list) }}
{{- $prefixes = concat $prefixes (list .migPrefix .prefix) }}
{{- end -}}
[object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(all,
  dyn(all) != null && all.exists(c, c.?resources.?requests.orValue({}).exists(name,
    name in {{ $names | compact | uniq | toJson }}
    {{- range $prefixes | compact | uniq }} || name.startsWith({{ toJson . }}){{ end }})))
{{- end }}

{{/* CEL: a list of the claim's, or the template's, spec.devices. Takes the field. */}}
{{- define "aliquot.devices" -}}
[object.spec.?spec.orValue(object.spec).?devices.?{{ . }}.orValue([])]
{{- end }}

{{/* CEL: this test is true of `name`, one of the capacity.requests of `want`. */}}
{{- define "aliquot.anyCapacity" -}}
{{ include "aliquot.devices" "requests" }}.exists(all, dyn(all) != null && all.exists(r,
  [dyn([r.?exactly.orValue(r)]), dyn(r.?firstAvailable.orValue([]))].exists(wants, wants.exists(want,
    want.?capacity.?requests.orValue({}).exists(name, {{ . }})))))
{{- end }}

{{/* The rules and first match conditions of an entry for claims and templates. */}}
{{- define "aliquot.writtenClaims" -}}
rules:
- apiGroups: [resource.k8s.io]
  apiVersions: [v1]
  resources: [resourceclaims, resourceclaimtemplates]
  operations: [CREATE, UPDATE]
matchConditions:
- name: new-spec
  expression: oldObject == null || object.spec != oldObject.spec
# These make claims from templates and limits, which have been through admission.
- name: not-generated
  expression: >-
    !(request.userInfo.username in [
    "system:kube-controller-manager",
    "system:serviceaccount:kube-system:resource-claim-controller",
    "system:serviceaccount:{{ .Release.Namespace }}:aliquot-controller"])
{{- end }}
