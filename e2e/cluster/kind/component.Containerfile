# One program that kubeadm runs in a pod.
ARG BASE=localhost/kind-base:dev
FROM ${BASE}
COPY * /usr/local/bin/
