# shellcheck shell=bash
# A new certificate authority for each cluster, and an identity for each of its parts.

new_key() { openssl ecparam -name prime256v1 -genkey -noout -out "$1.key"; }

# certify NAME SUBJECT OPTION...: reads the extensions from stdin.
certify() {
  new_key "$1"
  openssl x509 -new -days 365 -extfile /dev/stdin -out "$1.crt" -subj "${@:2}"
}

# issue NAME SUBJECT [ADDRESSES]: a client certificate; with addresses, a server's too.
issue() {
  certify "$1" "$2" -force_pubkey "$1.key" -CA ca.crt -CAkey ca.key <<CONF
extendedKeyUsage = clientAuth${3:+, serverAuth}
${3:+subjectAltName = $3}
CONF
}

# print_kubeconfig NAME SERVER: self-contained, so that it can be copied anywhere.
print_kubeconfig() {
  local pki=$CLUSTER_DIR/pki
  cat <<YAML
apiVersion: v1
kind: Config
current-context: aliquot
contexts:
- name: aliquot
  context: {cluster: aliquot, user: "$1"}
clusters:
- name: aliquot
  cluster:
    server: https://$2
    certificate-authority-data: $(base64 -w0 "$pki/ca.crt")
users:
- name: $1
  user:
    client-certificate-data: $(base64 -w0 "$pki/$1.crt")
    client-key-data: $(base64 -w0 "$pki/$1.key")
YAML
}

create_credentials() (
  umask 077
  mkdir "$CLUSTER_DIR/pki"
  cd "$CLUSTER_DIR/pki" || exit
  certify ca /CN=aliquot-local-ca -key ca.key <<CONF
basicConstraints = critical, CA:TRUE
keyUsage = critical, keyCertSign
CONF
  new_key service-accounts

  issue admin /O=system:masters/CN=admin
  issue kube-apiserver /O=system:masters/CN=kube-apiserver \
    "IP:127.0.0.1,IP:$API_ADDRESS,IP:$API_SERVICE_ADDRESS,DNS:kubernetes.default.svc"
  for name in kube-controller-manager kube-scheduler; do
    issue $name /CN=system:$name
    print_kubeconfig $name "$API_ADDRESS" >$name.kubeconfig
  done
  for name in $(node_names); do
    issue "$name" "/O=system:nodes/CN=system:node:$name" "IP:$(node_address "$name"),DNS:$name"
    print_kubeconfig "$name" "$API_ADDRESS" >"$name.kubeconfig"
  done
)
