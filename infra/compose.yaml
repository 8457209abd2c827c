# A team's servers and one worker. Run `python3 generate_secrets.py` first; see docs/team.md.
name: plantlab

x-service: &service
  restart: unless-stopped
  init: true
  security_opt: ["no-new-privileges:true"]

x-plantlab: &plantlab
  <<: *service
  image: plantlab:0.11.0
  pull_policy: never # built here; Docker Hub's image of this name would be a stranger's

x-health: &health {interval: 10s, timeout: 5s, retries: 3, start_period: 5m}

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: plantlab
  AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?run generate_secrets.py}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  AWS_ENDPOINT_URL: http://s3:8333

services:
  postgres:
    <<: *service
    image: postgres:15.18-bookworm
    command: [postgres, -c, listen_addresses=0.0.0.0]
    environment:
      PGPORT: "5432"
      POSTGRES_INITDB_ARGS: --auth=scram-sha-256 --encoding=UTF8
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run generate_secrets.py}
      MLFLOW_DATABASE_PASSWORD: ${MLFLOW_DATABASE_PASSWORD:?run generate_secrets.py}
      PREFECT_DATABASE_PASSWORD: ${PREFECT_DATABASE_PASSWORD:?run generate_secrets.py}
    configs: [{source: databases, target: /docker-entrypoint-initdb.d/databases.sql}]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      # By TCP, which stays closed until the databases exist.
      test: [CMD, pg_isready, --host=127.0.0.1]

  s3:
    <<: *service
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The master, the filer and the volume server ask for no password, so they stay inside.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=1000
      - -volume.preStopSeconds=1
      - -s3
      - -s3.iam=false
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.grpc=18333
      - -s3.port.iceberg=0
    environment:
      <<: *s3-keys
      # The gateway's gRPC port takes new keys from any caller, and cannot be turned off.
      # With these it demands a certificate, which no client has.
      WEED_GRPC_CA: /run/s3-grpc.pem
      WEED_GRPC_S3_CERT: /run/s3-grpc.pem
      WEED_GRPC_S3_KEY: /run/s3-grpc.pem
    configs: [{source: s3-grpc, target: /run/s3-grpc.pem}]
    volumes: ["s3:/data"]
    ports: ["${ADDRESS:?run generate_secrets.py}:8333:8333"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:8333/healthz"]

  mlflow:
    <<: *plantlab
    command:
      - python
      - /opt/plantlab/infra/mlflow_server.py # migrates the database, then runs `mlflow server`
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --port=5000
      - --workers=1
      - --backend-store-uri=postgresql+psycopg2:///mlflow
      - --artifacts-destination=s3://${PLANTLAB_BUCKET:-plantlab}/mlflow
    environment:
      <<: *s3-client
      PGHOST: postgres
      PGPORT: "5432"
      PGUSER: mlflow
      PGPASSWORD: ${MLFLOW_DATABASE_PASSWORD:?run generate_secrets.py}
      MLFLOW_AUTH_ADMIN_USERNAME: plantlab
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?run generate_secrets.py}
      MLFLOW_AUTH_CONFIG_PATH: /run/mlflow-auth.ini
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SESSION_KEY:?run generate_secrets.py}
      MLFLOW_LOGGING_LEVEL: INFO # MLflow's default, which importing plantlab would change
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:*,127.0.0.1:*,${ADDRESS}:5000
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${ADDRESS}:5000
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_ENABLE_AI_GATEWAY: "false"
    configs: [{source: mlflow-auth, target: /run/mlflow-auth.ini}]
    ports: ["${ADDRESS}:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:5000/health"]

  prefect:
    <<: *plantlab
    command: [prefect, server, start, --host=0.0.0.0, --port=4200]
    environment:
      PGHOST: postgres
      PGPORT: "5432"
      PGUSER: prefect
      PGPASSWORD: ${PREFECT_DATABASE_PASSWORD:?run generate_secrets.py}
      PREFECT_SERVER_API_AUTH_STRING: plantlab:${PREFECT_PASSWORD:?run generate_secrets.py}
      PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS: http://${ADDRESS}:4200
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg:///prefect
      PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED: "true" # for `prefect deployment run --watch`
      PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED: "true"
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/plantlab/ui
    ports: ["${ADDRESS}:4200:4200"]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:4200/api/ready"]

  worker:
    <<: *plantlab
    build:
      context: ..
      dockerfile: infra/Dockerfile
      args:
        TORCH_BACKEND: ${TORCH_BACKEND:-pypi}
    command: [python, /opt/plantlab/infra/worker.py]
    environment:
      <<: *s3-client
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: plantlab
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?run generate_secrets.py}
      PLANTLAB_BUCKET: ${PLANTLAB_BUCKET:-plantlab}
      PLANTLAB_MLFLOW_URL: http://${ADDRESS}:5000 # for the links in leaderboards
      PREFECT_API_URL: http://prefect:4200/api
      PREFECT_API_AUTH_STRING: plantlab:${PREFECT_PASSWORD:?run generate_secrets.py}
      PREFECT_UI_URL: http://${ADDRESS}:4200 # for the links in logs
    volumes: ["worker:/data"]
    shm_size: 2gb # Ray's object store
    stop_grace_period: 1m
    depends_on:
      s3: {condition: service_healthy}
      mlflow: {condition: service_healthy}
      prefect: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, wget, -qO/dev/null, "http://127.0.0.1:4280/health"]

configs:
  databases:
    content: |
      \getenv mlflow MLFLOW_DATABASE_PASSWORD
      \getenv prefect PREFECT_DATABASE_PASSWORD
      SET log_min_error_statement = panic; -- a failed statement would be logged with its password
      CREATE USER mlflow PASSWORD :'mlflow';
      CREATE USER prefect PASSWORD :'prefect';
      CREATE DATABASE mlflow OWNER mlflow;
      CREATE DATABASE prefect OWNER prefect;
      REVOKE ALL ON DATABASE mlflow, prefect FROM PUBLIC;
  mlflow-auth:
    content: |
      [mlflow]
      database_uri = postgresql+psycopg2:///mlflow
      default_permission = READ
      # Without the cache, every request pays for hashing the password.
      auth_cache_ttl_seconds = 60
  s3-grpc:
    content: ${S3_GRPC_PEM:?run generate_secrets.py}

volumes:
  postgres:
  s3:
  worker:
