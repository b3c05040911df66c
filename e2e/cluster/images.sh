# shellcheck shell=bash
# Building images, for the tests and for a release alike.

BASE_ROOT=$TOOLS/roots/base
ALIQUOT_PROGRAMS=("$BINARIES"/aliquot-{controller,kubelet-plugin,mps-supervisor})
# shellcheck disable=SC2034 # Used by the scripts that source this.
ALIQUOT_CONTEXT=("$BASE_ROOT" "$REPO/LICENSE" "$BINARIES/aliquot-cdi-hook" "${ALIQUOT_PROGRAMS[@]}")

# on_base_glibc PROGRAM ARGUMENT...
on_base_glibc() {
  local loader=("$BASE_ROOT/usr/lib/$MACHINE-linux-gnu"/ld-linux-*)
  "${loader[0]}" --library-path "${loader[0]%/*}" "$@"
}

check_against_base() {
  local program
  for program in "${ALIQUOT_PROGRAMS[@]}"; do
    on_base_glibc "$program" --help >/dev/null ||
      die "${program##*/}, as built on this host, cannot start with the image's glibc" \
        "build on a host or in a container whose glibc is no newer than Debian 13's, after cargo clean"
  done
}

# stand_in_for_examples CTR_IMAGES...: gives a node's demo image the name that the examples use.
stand_in_for_examples() { "$@" tag --force localhost/aliquot-demo:dev docker.io/library/ubuntu:24.04; }

# copy_context DIRECTORY FILE...
copy_context() {
  mkdir -p "$1"
  cp -a "${@:2}" "$1"
  # Cargo's files follow the user's umask, and pods run as any user.
  find "$1" -maxdepth 1 -type f -exec chmod u=rwX,go=rX {} +
}

# with_buildah COMMAND...: the command's Buildah starts empty, and sees $CACHE_DIR and the current directory.
with_buildah() {
  local namespaces=(--mount --net)
  ((EUID == 0)) || namespaces+=(--map-root-user)
  unshare "${namespaces[@]}" true || die "this host does not let $(id -un) create namespaces" \
    "sudo -E env \"PATH=\$PATH\" make ..., and if this is a container, run it with --privileged"
  unshare "${namespaces[@]}" "$SCRIPTS/inside/buildah" "$@"
}

# build_archive ARCHIVE TAG CONTAINERFILE BASE_ARCHIVE FILE...: the files are the build context.
# The same inputs give the same image. BASE_ARCHIVE may be empty.
build_archive() (
  local archive=$1 tag=$2 containerfile=$3 base=$4 work
  work=$(mktemp -d "$CACHE_DIR/build.XXXXXX")
  # shellcheck disable=SC2064 # The variable is gone by then.
  trap "rm -rf ${work@Q}" EXIT
  cd "$work" || exit
  copy_context context "${@:5}"
  cp "$containerfile" Containerfile
  [[ -z $base ]] || ln -s "$base" base.tar

  # Buildah's default limits are higher than root may set in some sandboxes.
  with_buildah buildah build --quiet --timestamp 0 \
    --isolation chroot --network host --ulimit nofile=1024:1024 --ulimit nproc=1024:1024 \
    --file Containerfile ${base:+--build-arg BASE=docker-archive:base.tar} \
    --tag "docker-archive:image.tar:$tag" context >/dev/null
  mv image.tar "$archive"
)
