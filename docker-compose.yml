# A service for a lab, on one machine. docs/cluster.md has the steps.
# Needs POSTGRES_PASSWORD, NSTAR_TOKEN and RAY_AUTH_TOKEN, in the environment or in .env.
name: nstar

x-nstar: &nstar
  build:
    context: .
    args: [PIP_EXTRA_INDEX_URL]
  init: true
  restart: unless-stopped
  stop_grace_period: 20s

x-data: &data
  type: bind
  source: ${NSTAR_DATA_DIR:-./data}
  target: /srv/data
  read_only: true
  bind: {create_host_path: false}  # Docker would create it as root

x-database: &database
  NSTAR_DATABASE_URL: postgresql+psycopg://nstar@postgres:5432/nstar
  PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}

x-ray: &ray
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret}
  NSTAR_DATA_DIR: /srv/data
  NSTAR_PLUGINS: ${NSTAR_PLUGINS:-}

x-probe: &probe
  interval: 10s
  timeout: 10s
  retries: 6
  start_period: 60s

x-worker: &worker
  <<: *nstar
  command: nstar node --address head:6379 --object-store-memory=200000000
  environment: *ray
  volumes: [*data]
  shm_size: 256m  # Ray uses it only if its object store fits, and otherwise the disk
  depends_on:
    head: {condition: service_healthy}
  healthcheck:
    <<: *probe
    test:
      - CMD
      - python
      - -c
      - import psutil; assert any(p.info["name"] == "raylet" for p in psutil.process_iter(["name"]))

services:
  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: nstar
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}
      POSTGRES_DB: nstar
    configs:
      - {source: mlflow-database, target: /docker-entrypoint-initdb.d/mlflow.sql, mode: 0444}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      <<: *probe
      # Over TCP, which stays closed while the databases are being created.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=nstar]

  mlflow:
    <<: *nstar
    # The server refuses the tables of an older MLflow, as after a new build of the image.
    command:
      - sh
      - -c
      - >-
        mlflow db upgrade postgresql+psycopg://nstar@postgres:5432/mlflow &&
        exec mlflow server --host 0.0.0.0 --port 5000 --workers 1 --uvicorn-opts=--no-access-log
        --backend-store-uri postgresql+psycopg://nstar@postgres:5432/mlflow
        --artifacts-destination /var/lib/mlflow
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it to a secret}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:*,localhost:*,127.0.0.1:*${MLFLOW_PUBLIC_HOST:+,${MLFLOW_PUBLIC_HOST}}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: ${NSTAR_MLFLOW_PUBLIC_URL:-http://localhost:5000}
    ports: ["127.0.0.1:5000:5000"]
    volumes: [mlflow:/var/lib/mlflow]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *probe
      # A real route by the name that the exporter uses: /health passes where these get 403.
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://mlflow:5000/api/2.0/mlflow/experiments/search?max_results=1")

  api:
    <<: *nstar
    command: nstar api --host 0.0.0.0 --port 8000
    environment:
      <<: *database
      NSTAR_TOKEN: ${NSTAR_TOKEN:?set it to a secret}
      NSTAR_ALLOWED_HOSTS: api
      NSTAR_PUBLIC_URL: ${NSTAR_PUBLIC_URL:-http://localhost:8000}
      NSTAR_DATA_DIR: /srv/data
    ports: ["127.0.0.1:8000:8000"]
    volumes: [*data]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/healthz")

  # Ray's head, with the dispatcher and the exporter beside it. It trains nothing.
  head:
    <<: *nstar
    hostname: head
    command: nstar node --head --num-cpus=0 --dashboard-host=0.0.0.0 --object-store-memory=200000000
    environment:
      <<: [*database, *ray]
      MLFLOW_TRACKING_URI: http://mlflow:5000
      NSTAR_MLFLOW_PUBLIC_URL: ${NSTAR_MLFLOW_PUBLIC_URL:-http://localhost:5000}
    ports: ["127.0.0.1:8265:8265"]
    volumes: [*data, head:/var/lib/nstar]
    shm_size: 256m
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *probe
      test: [CMD, python, -c, 'import socket; socket.create_connection(("head", 6379))']

  # Ray would count all the machine's CPUs once for each replica.
  worker:
    <<: *worker
    command: >-
      nstar node --address head:6379 --num-cpus=${WORKER_CPUS:-1} --object-store-memory=200000000
    deploy:
      replicas: ${WORKERS:-2}

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

configs:
  # A database of its own, so that each can be backed up and migrated alone.
  mlflow-database:
    content: CREATE DATABASE mlflow;

volumes:
  postgres:
  mlflow:
  head:
