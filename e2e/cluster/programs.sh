# shellcheck shell=bash
# The programs that go on the PATH of a cluster's user.

# krew_field NAME: what the release's krew manifest says for this platform.
krew_field() {
  kubectl label --local --kubeconfig /dev/null --filename "$FROM_DIST/aliquot.yaml" read=locally \
    --output jsonpath="{.spec.platforms[?(@.selector.matchLabels.arch=='$ARCH')].$1}"
}

# link_programs DIRECTORY: a release's plugin is verified and unpacked beside it, as krew would.
link_programs() {
  local plugin=$BINARIES/kubectl-aliquot archive
  if [[ -n $FROM_DIST ]]; then
    archive=$FROM_DIST/$(basename "$(krew_field uri)")
    sha256sum --check --status <<<"$(krew_field sha256)  $archive" || die "$archive does not match the krew manifest"
    mkdir "$1/../krew"
    tar --extract --file "$archive" --directory "$1/../krew"
    plugin=../krew/$(krew_field bin)
  fi
  ln -s "$(PATH=$KUBERNETES_BIN:$PATH type -P kubectl)" "$TOOLS/bin/helm" "$1"
  ln -s "$plugin" "$1/kubectl-aliquot"
  ln -s kubectl-aliquot "$1/kubectl_complete-aliquot"
}
