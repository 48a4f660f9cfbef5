# Slotwise, PostgreSQL, Prometheus and Grafana on one machine, open to no other:
#   deploy/make-secrets && docker compose -f deploy/compose.yaml up --build
name: slotwise

services:
  slotwise:
    image: slotwise:0.1.0-cpu
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      target: cpu
    command: [slotwise, serve, --config, /etc/slotwise/config.yaml]
    environment:
      HF_TOKEN: # passed on if set
      SLOTWISE_DATABASE: postgresql://slotwise@/slotwise?host=/var/run/postgresql
    depends_on:
      postgres: {condition: service_healthy}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - ./examples/one-model.yaml:/etc/slotwise/config.yaml:ro
      # The folder, not the file: an editor replaces the file, and a mount of it would keep the old one.
      - type: bind
        source: ./secrets/tenants
        target: /etc/slotwise/tenants
        read_only: true
        bind: {create_host_path: false}
      - model-cache:/cache
      - postgres-socket:/var/run/postgresql
    init: true
    shm_size: 1gb
    stop_grace_period: 20s # time to write the usage records of open requests
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
      start_period: 10m # the first start downloads the model

  # It has no network, and so needs no password: only a container that mounts its socket can reach it.
  postgres:
    image: postgres:17
    network_mode: none
    environment:
      POSTGRES_USER: slotwise
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      - postgres-data:/var/lib/postgresql/data
      - postgres-socket:/var/run/postgresql
    shm_size: 256mb
    restart: unless-stopped
    healthcheck:
      # Over TCP, since the image's first start runs a temporary server on the socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, slotwise]
      interval: 5s

  prometheus:
    image: prom/prometheus:v3.5.0
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus-data:/prometheus
    secrets: [prometheus.key]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD__FILE: /run/secrets/grafana.password
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/slotwise-service.json
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana-data:/var/lib/grafana
    secrets: [grafana.password]
    restart: unless-stopped

secrets:
  prometheus.key: {file: ./secrets/prometheus.key}
  grafana.password: {file: ./secrets/grafana.password}

volumes:
  model-cache:
  postgres-data:
  postgres-socket:
  prometheus-data:
  grafana-data:
