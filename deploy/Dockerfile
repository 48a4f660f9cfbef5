# From the root of the clone:
#   docker build -f deploy/Dockerfile --target cpu -t slotwise:0.1.0-cpu .
#   docker build -f deploy/Dockerfile --target cuda -t slotwise:0.1.0-cuda .
# The base is any Debian with Python 3.11 or later as `python3`, with its headers and `venv`.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE} AS base
RUN useradd --uid 1000 --home-dir /cache --create-home --skel /dev/null slotwise
# Models, packed weights and compiled kernels are all cached under the home folder.
ENV HOME=/cache PATH=/opt/slotwise/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1
EXPOSE 8000
# Beyond loopback this needs keys (SLOTWISE_TENANTS or SLOTWISE_API_KEY), and says so.
CMD ["slotwise", "serve", "--host", "0.0.0.0"]

FROM base AS source
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY scripts/install scripts/
COPY kernels kernels
COPY model_runtime model_runtime
COPY serve_app serve_app

FROM source AS install-cuda
# PyTorch's default build brings Triton and the CUDA libraries; the node's driver brings the rest.
RUN python3 -m venv /opt/slotwise && /opt/slotwise/bin/pip install torch==2.13.0 .

FROM source AS install-cpu
RUN scripts/install /opt/slotwise .

FROM base AS cuda
# Triton compiles a launcher for each kernel at run time.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -r /var/lib/apt/lists
COPY --from=install-cuda /opt/slotwise /opt/slotwise
# Where some clusters mount the driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 1000
WORKDIR /cache

FROM base AS cpu
COPY --from=install-cpu /opt/slotwise /opt/slotwise
USER 1000
WORKDIR /cache
