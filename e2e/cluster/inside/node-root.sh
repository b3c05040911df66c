# shellcheck shell=bash
# Builds a node's root file system in the current directory, a tmpfs. A hostPath volume therefore
# reaches none of the host's files, bar the node's logs and a read-only view of the tools and, with
# GPU=real, of the host's system.
source "$SCRIPTS/inside/system.sh"

# install_system NODE KUBELET
install_system() {
  local dir
  cp -a "$TOOLS/roots/shell/." .
  mkdir -p "$CLUSTER_DIR/log/$1"
  mount --mkdir --bind "$CLUSTER_DIR/log/$1" var/log
  mount --mkdir -t tmpfs -o mode=755 run run
  for dir in "$CLUSTER_DIR/disks/$1"/*; do
    mount --mkdir --bind "$dir" "var/lib/${dir##*/}"
  done
  # These keep their paths, which conda's programs have built in.
  install -D /dev/null ".$2"
  mount --bind -o ro "$2" ".$2"
  mount --mkdir --bind -o ro "$TOOLS" ".$TOOLS"
  mkdir -p opt/cni
  ln -s "$TOOLS/conda-cluster/lib/cni" opt/cni/bin
}

# install_configuration NODE
install_configuration() {
  local config=$SCRIPTS/config pki=$CLUSTER_DIR/pki
  mkdir -p etc/{cni/net.d,containerd,kubernetes}
  cp "$config/containerd.toml" etc/containerd/config.toml
  sed "s|POD_SUBNET|$(pod_subnet "$1")|" "$config/cni.json" >etc/cni/net.d/pods.conflist
  cp "$config/kubelet.yaml" "$pki/ca.crt" etc/kubernetes
  cp "$pki/$1.kubeconfig" etc/kubernetes/kubeconfig
  cp "$pki/$1.crt" etc/kubernetes/kubelet.crt
  cp "$pki/$1.key" etc/kubernetes/kubelet.key
  echo "127.0.0.1 localhost $1" >etc/hosts
  echo 'PRETTY_NAME="Aliquot local node"' >etc/os-release
  openssl rand -hex 16 >etc/machine-id
  touch etc/resolv.conf
}

mount_devices() {
  mount --mkdir -t tmpfs -o mode=755 dev dev
  cp -a /dev/{full,null,random,tty,urandom,zero} dev
  mknod -m 400 dev/kmsg c 1 11
  mount --mkdir -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
  mount --mkdir -t tmpfs shm dev/shm
  ln -s pts/ptmx /proc/self/fd dev
}

# mount_kernel_interfaces NODE
mount_kernel_interfaces() {
  local mount_point dir
  mount --mkdir -t proc proc proc
  mount --mkdir -t sysfs -o ro sysfs sys

  [[ -e /sys/fs/cgroup/cgroup.controllers ]] || mount -t tmpfs -o mode=755 cgroup sys/fs/cgroup
  while read -r mount_point dir; do
    mount --mkdir --bind "$dir/$1" ".$mount_point"
  done <"$CLUSTER_DIR/cgroups"
  shield_host_settings .
}

# Gives the node the host's NVIDIA driver, read-only, where the GPU Operator would put one. Links in
# the driver's files lead all over the system, and Aliquot is to find them there by itself.
mount_host_driver() {
  local path root=run/nvidia/driver
  mkdir -p $root
  for path in /{bin,etc,lib,lib64,opt,proc/driver,sbin,usr} /run/nvidia-{fabricmanager,persistenced}; do
    if [[ -L $path ]]; then
      cp -a --parents "$path" $root
    elif [[ -d $path ]]; then
      mount --mkdir --rbind -o ro=recursive "$path" "$root$path"
    fi
  done
  touch $root/proc/devices
  mount --bind -o ro /proc/devices $root/proc/devices
  find /dev -maxdepth 1 \( -name 'nvidia*' -o -name dri \) -exec cp -a -t dev {} +
}

switch_root() {
  mkdir .host
  pivot_root . .host
  PATH=$TOOLS/bin:/usr/bin:/usr/sbin
  cd /
  umount --lazy /.host
  rmdir /.host
  # Only now, with the host's mounts gone, so that nothing can propagate to them.
  mount --make-rshared /
}
