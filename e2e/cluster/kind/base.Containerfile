# What kind's nodes and their control plane have in common.
FROM scratch
COPY kind/ /
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
