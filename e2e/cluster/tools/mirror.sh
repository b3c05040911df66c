# shellcheck shell=bash
# Choosing a Debian mirror. The caller defines get and index_url.

apt_mirrors() {
  grep -rhsv '^\s*#' /etc/apt/{sources.list,sources.list.d,mirrors} | grep -oE 'https?://\S+/debian/?(\s|$)'
}

# Packages are not checked against Debian's signature, so these are only Debian's own hosts, over
# HTTPS. The shortest names come first, since those that name no country serve every one.
listed_mirrors() {
  get https://www.debian.org/mirror/list | grep -oE '//[a-z0-9.]+\.debian\.org/debian/' |
    awk '{ print length, "https:" $0 }' | sort -k1,1n -k2 -u | cut -d ' ' -f 2
}

debian_mirror() {
  local source url
  [[ -z ${DEBIAN_MIRROR:-} ]] || { echo "$DEBIAN_MIRROR" && return; }
  for source in apt_mirrors listed_mirrors; do
    while read -r url; do
      # Third parties name their repositories /debian too, so a candidate has to have the index.
      get --head "$(index_url "${url%/}" non-free)" &>/dev/null && echo "$url" && return
    done < <($source)
  done
  die "no Debian mirror answers, of this host's apt sources or of Debian's list" \
    "set DEBIAN_MIRROR to any Debian mirror's URL (it usually ends in /debian)"
}
