# From the repository's root: docker build -f deploy/Dockerfile --build-arg VARIANT=cpu -t disagg:0.1.0-cpu .
# The variants cpu and cuda run our workers. vllm and vllm-cuda run vLLM's CPU and CUDA builds with our connector.
# The CUDA libraries come with PyTorch's wheels, and the driver from the container runtime.
ARG BASE=debian:bookworm-slim
ARG VARIANT=cpu

FROM ${BASE} AS runtime
ARG VARIANT
# Triton compiles a small launcher on first use, and torch.compile may compile C++. The CPU kernels bring their own compiler.
RUN case "$VARIANT" in cpu) more= ;; vllm) more=libnuma1 ;; cuda) more="gcc libc6-dev python3-dev" ;; \
        vllm-cuda) more="gcc g++ libc6-dev python3-dev libnuma1" ;; \
        *) echo "VARIANT must be cpu, cuda, vllm or vllm-cuda" >&2; exit 1 ;; esac \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates python3 $more \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && useradd --uid 10001 --user-group --create-home disagg \
    && install --directory --owner disagg --group disagg /models /secrets/cluster /secrets/api

FROM runtime AS build
ARG VARIANT
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
# For a mirror.
ARG PIP_INDEX_URL PIP_FIND_LINKS PIP_CERT
ENV PIP_NO_CACHE_DIR=1 PATH=/opt/disagg/bin:$PATH
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3-venv \
    && python3 -m venv /opt/disagg
COPY deploy/constraints.txt deploy/constraints-vllm-cuda.txt /tmp/
RUN case "$VARIANT" in \
        cuda) pip install -c /tmp/constraints.txt torch ;; \
        vllm-cuda) pip install -c /tmp/constraints-vllm-cuda.txt vllm ;; \
        *) pip install -c /tmp/constraints.txt --no-deps --index-url "$TORCH_CPU_INDEX" torch ;; esac
COPY . /source
RUN case "$VARIANT" in \
        vllm) /source/deploy/install-vllm python /source ;; \
        vllm-cuda) pip install -c /tmp/constraints-vllm-cuda.txt vllm '/source[engine]' ;; \
        *) pip install -c /tmp/constraints.txt '/source[engine]' ;; esac

# Each variant has a stage for the settings that no other variant may get.
FROM runtime AS settings-cpu

FROM runtime AS settings-cuda

FROM runtime AS settings-vllm
ENV VLLM_NO_USAGE_STATS=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCHDYNAMO_DISABLE=1

FROM runtime AS settings-vllm-cuda
# FlashInfer builds its sampler and its all-reduce with a CUDA toolkit, which the image lacks.
ENV VLLM_NO_USAGE_STATS=1 VLLM_USE_FLASHINFER_SAMPLER=0 VLLM_ALLREDUCE_USE_FLASHINFER=0
# Several of vLLM's kernel libraries ignore XDG_CACHE_HOME, and keep their caches in the home folder.
ENV HOME=/tmp

FROM settings-${VARIANT}
COPY --from=build /opt/disagg /opt/disagg
# Only /models and /tmp are written, so the root file system can be read-only.
# Some clusters mount the driver at /usr/local/nvidia, and leave the paths to the image.
ENV PATH=/opt/disagg/bin:$PATH:/usr/local/nvidia/bin LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    HF_HOME=/models XDG_CACHE_HOME=/tmp/cache NUMBA_CACHE_DIR=/tmp/cache/numba \
    TRITON_HOME=/tmp/cache CUDA_CACHE_PATH=/tmp/cache/cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    XDG_CONFIG_HOME=/tmp/config
USER 10001:10001
WORKDIR /home/disagg
ENTRYPOINT ["disagg"]
