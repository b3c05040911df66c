# shellcheck shell=bash

# conda_create PREFIX ARGUMENT...: makes a fresh environment from conda-forge.
conda_create() {
  local client prefix=$1
  shift
  client=$(type -P micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}" | sed -n 1p) || true
  [[ -n $client ]] || die "no conda client is on PATH" "install micromamba, mamba or conda"

  rm -rf "$prefix"
  CONDA_PKGS_DIRS=$TOOLS/conda-downloads \
    "$client" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  rm -rf "$TOOLS/conda-downloads"
}
