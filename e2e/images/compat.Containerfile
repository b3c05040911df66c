# Like vLLM's: its loader cache names a forward-compatibility libcuda, here that of driver 570.
ARG BASE=localhost/aliquot-demo:dev
FROM ${BASE}
COPY libcuda_sim.so /usr/local/cuda-12.8/compat/libcuda.so.570.86.10
RUN ln -s cuda-12.8 /usr/local/cuda && echo /usr/local/cuda/compat >/etc/ld.so.conf.d/00-cuda-compat.conf && ldconfig
