# Stands in for the distroless base of deploy/Containerfile, so that nothing is pulled.
FROM scratch
COPY base/ /
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
