# shellcheck shell=bash
# What a node's first process does for the kubelet, on the local cluster and on kind alike.

# shield_host_settings ROOT: the kubelet sets these for the whole machine. Give it files to write to instead.
shield_host_settings() {
  local setting
  for setting in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
    [[ -e $1/proc/sys/$setting ]] || continue
    install -D -m 644 <(cat "$1/proc/sys/$setting") "$1/run/sysctl/$setting"
    mount --bind "$1/run/sysctl/$setting" "$1/proc/sys/$setting"
  done
}

# keep_running NAME COMMAND...: as under systemd, so that a test can kill either program.
keep_running() {
  while true; do
    "${@:2}" &>>"/var/log/$1.log" &
    echo $! >"/run/$1.pid"
    wait $! || true
    sleep 1
  done
}
