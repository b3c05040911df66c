# shellcheck shell=bash
# A cluster's cgroups: one directory in each hierarchy, with a child for the control plane and for each node.
# $CLUSTER_DIR/cgroups lists them as "mount-point directory", and is written before any is made.

is_cgroup_v2() { [[ -e /sys/fs/cgroup/cgroup.controllers ]]; }

# plan_cgroups NAME
plan_cgroups() {
  local controller hierarchy own
  if is_cgroup_v2; then
    for controller in cpu memory pids; do
      grep -qw "$controller" /sys/fs/cgroup/cgroup.subtree_control ||
        die "the kubelet needs the $controller cgroup controller" \
          "echo +$controller >/sys/fs/cgroup/cgroup.subtree_control"
    done
    # Not below our own cgroup: one that holds processes cannot pass controllers on.
    echo "/sys/fs/cgroup /sys/fs/cgroup/$1"
    return
  fi
  # Below our own cgroup, so that the caller's limits hold for the cluster.
  while IFS=: read -r _ hierarchy own; do
    [[ -n $hierarchy && $hierarchy != name=* ]] || continue
    # Inside a container, the mount may show only a subtree of the hierarchy.
    awk -v controller=",${hierarchy%%,*}," -v own="$own/" -v name="$1" '
      $(NF - 2) == "cgroup" && index("," $NF ",", controller) && index(own, $4) == 1 {
        print $5, $5 "/" substr(own, length($4) + 1) name; exit
      }' /proc/self/mountinfo
  done </proc/self/cgroup
}

create_cgroups() {
  local dir controller
  while read -r _ dir; do
    mkdir "$dir"
    if is_cgroup_v2; then
      for controller in $(<"$dir/cgroup.controllers"); do
        echo "+$controller" >"$dir/cgroup.subtree_control"
      done
    elif [[ -e $dir/cpuset.cpus ]]; then
      # A new cpuset is empty, and admits no process until it is filled.
      cat "$dir/../cpuset.cpus" >"$dir/cpuset.cpus"
      cat "$dir/../cpuset.mems" >"$dir/cpuset.mems"
      echo 1 >"$dir/cgroup.clone_children"
    fi
  done <"$CLUSTER_DIR/cgroups"
}

# join_cgroups CHILD: moves this shell there.
join_cgroups() {
  local dir
  while read -r _ dir; do
    mkdir -p "$dir/$1"
    echo 0 >"$dir/$1/cgroup.procs"
  done <"$CLUSTER_DIR/cgroups"
}

# exec_in_cgroup_namespace CHILD COMMAND...: a cgroup namespace is rooted where its creator stands. The
# command then steps aside into a child, because under cgroup v2 only an empty cgroup can pass controllers on.
exec_in_cgroup_namespace() {
  join_cgroups "$1"
  # shellcheck disable=SC2016 # The inner shell expands these.
  exec unshare --cgroup bash -ec '
    source "$SCRIPTS/cgroups.sh"
    join_cgroups "$1/system"
    exec "${@:2}"' - "$@"
}

# Reads the list from stdin.
remove_cgroups() {
  local dir deadline=$((SECONDS + 30))
  while read -r _ dir; do
    # A cgroup stays busy until its last process has finished dying.
    until [[ ! -d $dir ]] || find "$dir" -depth -type d -delete 2>/dev/null; do
      ((SECONDS < deadline)) || die "the cgroup $dir still holds processes"
      sleep 0.1
    done
  done
}
