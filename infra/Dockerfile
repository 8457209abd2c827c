# One image for the servers, the worker and Ray's nodes. torch brings its own CUDA, so a GPU needs
# only the host's driver. Build from the repository's root.
FROM python:3.11.7-slim-bookworm

# git: DVC. wget: health checks. rsync, ssh, procps: `ray up`. gcc: Triton kernels.
# Debian drops a package's old versions, so pinning them would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        gcc git libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv==0.14.0

# Into the system's Python, since Ray's launchers use login shells, which reset PATH.
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
WORKDIR /opt/plantlab
COPY pyproject.toml requirements.lock infra/relax_torch_pins.py ./
# `cpu` or `cu126` selects another build of torch; see docs/install.md.
ARG TORCH_BACKEND=pypi
# As a constraint, the lock fixes versions and hashes, and its development tools stay out.
RUN if [ "$TORCH_BACKEND" = pypi ]; then \
        cp requirements.lock constraints.txt; \
    else \
        python relax_torch_pins.py <requirements.lock >constraints.txt \
        && export UV_TORCH_BACKEND="$TORCH_BACKEND"; \
    fi \
    && uv pip install --requirements pyproject.toml --extra team --constraints constraints.txt
COPY . .
RUN uv pip install --no-deps --build-constraints requirements.lock . \
    && chmod -R a+rX . \
    && useradd --create-home --uid 1000 plantlab \
    && install --directory --owner plantlab --group plantlab /data

# GKE mounts the driver in /usr/local/nvidia, and sets no search path. Elsewhere the link dangles.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
RUN ln --symbolic /usr/local/nvidia/bin/nvidia-smi /usr/local/bin/nvidia-smi

# The servers and Ray do not import tasks/common/environment.py, so its list is repeated here.
ENV DO_NOT_TRACK=1 \
    DVC_NO_ANALYTICS=1 \
    DVC_STUDIO_OFFLINE=true \
    HF_HUB_DISABLE_TELEMETRY=1 \
    HF_HUB_DISABLE_UPDATE_CHECK=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    ORT_DISABLE_TELEMETRY=1 \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=""
ENV HOME=/home/plantlab \
    PLANTLAB_WORKSPACE=/data/leaves \
    PREFECT_WORKER_QUERY_SECONDS=2 \
    PREFECT_WORKER_WEBSERVER_HOST=127.0.0.1 \
    PREFECT_WORKER_WEBSERVER_PORT=4280 \
    PYTHONUNBUFFERED=1 \
    RAY_AUTH_MODE=token \
    RAY_worker_niceness=0 \
    XDG_CACHE_HOME=/data/cache

USER 1000:1000
# Without this file, Ray probes the clouds' metadata addresses at start-up.
RUN echo '{}' > /home/plantlab/ray_bootstrap_config.yaml
WORKDIR /data
CMD ["python", "/opt/plantlab/infra/worker.py"]
