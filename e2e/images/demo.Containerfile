# What the demo's and the tests' pods run: glibc, bash, BusyBox and a CUDA client.
FROM scratch
COPY shell/ /
COPY cuda-probe /usr/local/bin/
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
# Real images come with a loader cache that knows nothing of NVIDIA's libraries.
RUN ["ldconfig"]
CMD ["bash"]
