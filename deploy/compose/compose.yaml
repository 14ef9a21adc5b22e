# Berth on one machine. See docs/operating/deploy-compose.md.
name: berth

x-berth: &berth
  image: berth
  pull_policy: never # The service "credentials" builds it.
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  restart: unless-stopped
  networks: [scheduler]

x-tracing: &tracing
  OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317

x-stateless: &stateless
  <<: *berth
  environment:
    <<: *tracing
    BERTH_STATE_DIR: /tmp/berth
  volumes:
    - ./config:/etc/berth:ro,z
    - scheduler-tls:/credentials/tls:ro
  depends_on:
    credentials: {condition: service_completed_successfully}

x-ledger-user: &ledger-user
  <<: *berth
  environment:
    <<: *tracing
    BERTH_STATE_DIR: /tmp/berth
    PGPASSFILE: /credentials/database/pgpass
  volumes:
    - ./config:/etc/berth:ro,z
    - scheduler-tls:/credentials/tls:ro
    - database-password:/credentials/database:ro
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  # Runs once at each start. It is root only to hand new volumes to the image's user.
  credentials:
    <<: *berth
    build:
      context: ../..
      args: [PIP_INDEX_URL, PIP_EXTRA_INDEX_URL, PIP_TRUSTED_HOST]
      secrets: [pip-cert]
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE]
    entrypoint: [sh, /make-credentials.sh]
    command: [--host, submit]
    restart: "no"
    healthcheck: {test: [NONE]}
    volumes:
      - ./make-credentials.sh:/make-credentials.sh:ro,z
      - authority:/credentials/authority
      - scheduler-tls:/credentials/scheduler
      - console-tls:/credentials/console
      - database-password:/credentials/database
      - agent-credentials:/credentials/agent
      - worker-credentials:/credentials/worker

  postgres:
    image: postgres:15-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: berth
      POSTGRES_DB: berth
      POSTGRES_PASSWORD_FILE: /credentials/database/password
    volumes:
      - database-password:/credentials/database:ro
      - database:/var/lib/postgresql/data
    networks: [scheduler]
    healthcheck:
      # Over TCP, since the server that sets up a new database listens on its socket alone.
      test: pg_isready --host 127.0.0.1 --username berth
      interval: 2s
      retries: 60
    depends_on:
      credentials: {condition: service_completed_successfully}

  jaeger:
    image: cr.jaegertracing.io/jaegertracing/jaeger:2.20.0
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686"]
    networks: [scheduler]

  migrate:
    <<: *ledger-user
    command: migrate --config /etc/berth/scheduler.yaml
    restart: on-failure
    healthcheck: {test: [NONE]}
    depends_on:
      postgres: {condition: service_healthy}

  submit:
    <<: *ledger-user
    command: >-
      serve submit --config /etc/berth/scheduler.yaml --state-dir /var/lib/berth
      --listen 0.0.0.0:7443 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441
    ports: ["127.0.0.1:7443:7443"]
    volumes:
      - ./config:/etc/berth:ro,z
      - scheduler-tls:/credentials/tls:ro
      - database-password:/credentials/database:ro
      - submit-state:/var/lib/berth # Holds the administrator's token, and the store.

  sampler:
    <<: *stateless
    command: >-
      serve sampler --config /etc/berth/scheduler.yaml
      --listen 0.0.0.0:7445 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441

  decision:
    <<: *stateless
    command: >-
      serve decision --config /etc/berth/scheduler.yaml
      --listen 0.0.0.0:7446 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441

  commit:
    <<: *ledger-user
    command: >-
      serve commit --config /etc/berth/scheduler.yaml
      --listen 0.0.0.0:7447 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441

  rebalancer:
    <<: *ledger-user
    command: >-
      serve rebalancer --config /etc/berth/scheduler.yaml
      --listen 0.0.0.0:7449 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441

  console:
    <<: *berth
    command: >-
      serve console --config /etc/berth/scheduler.yaml --state-dir /var/lib/berth
      --listen 0.0.0.0:7480 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441
    ports: ["127.0.0.1:7480:7480"]
    volumes:
      - ./config:/etc/berth:ro,z
      - console-tls:/credentials/tls:ro
      - console-state:/var/lib/berth # Holds the sessions.
    depends_on:
      credentials: {condition: service_completed_successfully}

  agent:
    <<: *berth
    command: >-
      serve agent --config /etc/berth/agent.yaml
      --listen 0.0.0.0:7444 --health-listen 0.0.0.0:7440 --metrics-listen 0.0.0.0:7441
    environment: *tracing
    volumes:
      - ./config:/etc/berth:ro,z
      - agent-credentials:/credentials/agent:ro
      - agent-state:/var/lib/berth
    networks: [scheduler, workers]
    depends_on:
      credentials: {condition: service_completed_successfully}

  # Jobs run in this container, so it shares no volume with another service, and a network only with the agent.
  worker:
    <<: *berth
    command: >-
      worker --name worker --no-isolation --container-engine none --agent agent:7448
      --ca-file /credentials/worker/ca.crt --token-file /credentials/worker/worker-token
    init: true
    healthcheck:
      # A worker opens no port, so look for its connection to port 7448. With no check, "up --wait" fails.
      test: grep -qs ':1D18 01 ' /proc/net/tcp /proc/net/tcp6
    volumes:
      - worker-credentials:/credentials/worker:ro
      - worker-state:/var/lib/berth
    networks: [workers]
    depends_on:
      agent: {condition: service_started}

secrets:
  pip-cert: {file: "${PIP_CERT:-/dev/null}"} # The authority of another package index, for the build.

networks:
  scheduler: {}
  workers: {}

volumes:
  authority: {}
  scheduler-tls: {}
  console-tls: {}
  database-password: {}
  agent-credentials: {}
  worker-credentials: {}
  database: {}
  submit-state: {}
  console-state: {}
  agent-state: {}
  worker-state: {}
