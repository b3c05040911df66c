# A node of kind, in place of kindest/node.
ARG BASE=localhost/kind-base:dev
FROM ${BASE}
COPY containerd containerd-shim-runc-v2 ctr kubeadm kubectl kubelet runc node system.sh /usr/local/bin/
COPY host-local loopback ptp /opt/cni/bin/
COPY containerd.toml /etc/containerd/config.toml
COPY *.tar /usr/share/images/
RUN mkdir -p /etc/kubernetes/manifests /kind && kubeadm version --output short >/kind/version
ENTRYPOINT ["node"]
