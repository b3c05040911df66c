{{/* Every dialect, as JSON. */}}
{{- define "aliquot.dialects" -}}
{{ mergeOverwrite (.Files.Get "dialects.yaml" | fromYaml) (deepCopy .Values.dialects) | toJson }}
{{- end }}

{{/*
A configuration's metadata. Takes its name. Without the annotation, AKS edits each entry's namespaceSelector, and Helm's
next upgrade conflicts with that. AKS does so to shield kube-system, but no entry that fails closed matches an
object that asks nothing of Aliquot.
*/}}
{{- define "aliquot.webhookConfiguration" -}}
metadata:
  name: {{ . }}
  annotations:
    admissions.enforcer/disabled: "true"
{{- end }}

{{/* What all entries have. The controller adds the caBundle. Takes root, name, path and onFailure, and perhaps timeout. */}}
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
  timeoutSeconds: {{ .timeout | default 5 }}
{{- end }}

{{/* CEL: a container asks for a resource of one of these dialects, or for one that starts with a `prefix`. */}}
{{- define "aliquot.asksIn" -}}
{{- $names := list }}
{{- $prefixes := list }}
{{- range . }}
{{- $names = concat $names (list .count .memory .memoryPercentage .maxMemory .compute .replica) (.ignored | default list) }}
{{- $prefixes = concat $prefixes (list .migPrefix .prefix) }}
{{- end -}}
{{- $test := print "name in " ($names | compact | uniq | toJson) }}
{{- range $prefixes | compact | uniq }}
{{- $test = printf "%s || name.startsWith(%s)" $test (toJson .) }}
{{- end }}
{{- include "aliquot.anyResource" $test }}
{{- end }}

{{/*
CEL: this test is true of `name`, a resource that a container asks for.
Limits have been copied to requests by then. The object has not been validated yet, so any list may be null.
*/}}
{{- define "aliquot.anyResource" -}}
[object.spec.?containers.orValue([]), object.spec.?initContainers.orValue([])].exists(all,
  dyn(all) != null && all.exists(c, c.?resources.?requests.orValue({}).exists(name,
    {{ . }})))
{{- end }}

{{/* CEL: a list of the claim's, or the template's, spec.devices. Takes the field. */}}
{{- define "aliquot.devices" -}}
[object.spec.?spec.orValue(object.spec).?devices.?{{ . }}.orValue([])]
{{- end }}

{{/* CEL: this test is true of `want`, a request or one of its alternatives. */}}
{{- define "aliquot.anyRequest" -}}
{{ include "aliquot.devices" "requests" }}.exists(all, dyn(all) != null && all.exists(r,
  [dyn([r.?exactly.orValue(r)]), dyn(r.?firstAvailable.orValue([]))].exists(wants, wants.exists(want,
    {{ . }}))))
{{- end }}

{{/* CEL: this test is true of `name`, one of the capacity.requests of `want`. */}}
{{- define "aliquot.anyCapacity" -}}
{{ include "aliquot.anyRequest" (printf "want.?capacity.?requests.orValue({}).exists(name, %s)" .) }}
{{- end }}

{{/* The rules and first match condition of an entry for new specs. Takes a group, a version and resources. */}}
{{- define "aliquot.written" -}}
rules:
- apiGroups: [{{ index . 0 }}]
  apiVersions: [{{ index . 1 }}]
  resources: {{ slice . 2 | toJson }}
  operations: [CREATE, UPDATE]
matchConditions:
- name: new-spec
  expression: oldObject == null || object.spec != oldObject.spec
{{- end }}

{{/* The same for claims and templates. */}}
{{- define "aliquot.writtenClaims" -}}
{{ include "aliquot.written" (list "resource.k8s.io" "v1" "resourceclaims" "resourceclaimtemplates") }}
# These make claims from templates and limits, which have been through admission.
- name: not-generated
  expression: >-
    !(request.userInfo.username in [
    "system:kube-controller-manager",
    "system:serviceaccount:kube-system:resource-claim-controller",
    "system:serviceaccount:{{ .Release.Namespace }}:aliquot-controller"])
{{- end }}
