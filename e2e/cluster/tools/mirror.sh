# shellcheck shell=bash
# Choosing a Debian mirror. The caller defines get and index_url.

# Third parties name their repositories /debian too, so a candidate has to have the index.
mirror_from_apt() {
  local url
  while read -r url; do
    get --head "$(index_url "${url%/}" non-free)" &>/dev/null && echo "$url" && return
  done < <(grep -rhsv '^\s*#' /etc/apt/{sources.list,sources.list.d,mirrors} | grep -oE 'https?://\S+/debian/?(\s|$)')
  return 1
}

debian_mirror() {
  [[ -z ${DEBIAN_MIRROR:-} ]] || { echo "$DEBIAN_MIRROR" && return; }
  mirror_from_apt || die "this host's apt sources name no Debian mirror that answers" \
    "set DEBIAN_MIRROR to any Debian mirror's URL (it usually ends in /debian)"
}
