# Holds a pod's namespaces open, as Kubernetes' pause image does.
FROM scratch
COPY catatonit /
USER 65535:65535
ENTRYPOINT ["/catatonit", "-P"]
