# One image for every service of docker-compose.yml but PostgreSQL.
FROM python:3.11-slim

# pip's own setting, to choose a CPU or CUDA build of torch.
ARG PIP_EXTRA_INDEX_URL=""

RUN --mount=type=bind,target=/src \
    pip install --no-cache-dir --constraint /src/constraints.txt /src

# The file in HOME stops Ray from asking cloud metadata servers, also when it is started by hand.
RUN useradd --create-home --uid 1000 nstar \
    && echo '{}' > /home/nstar/ray_bootstrap_config.yaml \
    && install --directory --owner nstar /var/lib/nstar /var/lib/mlflow

ENV NSTAR_HOME=/var/lib/nstar \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL="" \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI=""

USER nstar
WORKDIR /home/nstar
CMD ["nstar", "--help"]
