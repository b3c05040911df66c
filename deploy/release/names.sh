# shellcheck shell=bash
# shellcheck disable=SC2034 # Used by the scripts that source this.
# The names of a release's files. Cargo.toml has the version.

VERSION=$(sed -n 's/^version = "\(.*\)".*/\1/p' "$REPO/Cargo.toml")
CHART_ARCHIVE=aliquot-$VERSION.tgz
IMAGE_PREFIX=aliquot-image-$VERSION-linux-
IMAGE_ARCHIVE=$IMAGE_PREFIX$ARCH.tar.gz
CLI_PREFIX=kubectl-aliquot-$VERSION-linux-
