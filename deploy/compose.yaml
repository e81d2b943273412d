# docs/deploy.md is the manual for this file.
name: redoubt

x-locked: &locked
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: json-file, options: { max-size: 10m, max-file: "3" } }

x-redoubt: &redoubt
  <<: *locked
  image: ${REDOUBT_IMAGE:-redoubt:local}
  # It is built here. An image of this name from a registry would be a stranger's.
  pull_policy: never

x-service: &service
  <<: *redoubt
  restart: unless-stopped

x-often: &often { interval: 3s, timeout: 10s, retries: 5, start_period: 120s }

x-settings: &settings
  REDOUBT_SETTINGS: |
    log_format = "json"
    default_image = "${REDOUBT_IMAGE:-redoubt:local}"
    [addresses]
    freeze = "freeze:7400"
    ledger = "ledger:7400"
    release = "release:7400"
    gateway = "gateway:7400"
    egress = "egress:7400"
    runner = "runner:7400"
    quota = "quota:7400"
    monitor = "monitor:7400"
    [database]
    ledger = "postgres://redoubt_ledger@postgres/postgres"
    release = "postgres://redoubt_release@postgres/postgres"
    quota = "postgres://redoubt_quota@postgres/postgres"
  REDOUBT_SETTINGS_USER: ${REDOUBT_EXTRA_SETTINGS:-}

x-job: &job
  <<: *redoubt
  environment:
    REDOUBT_HOMES: /homes
    REDOUBT_BACKUP_KEY: ${REDOUBT_BACKUP_KEY:-}
    REDOUBT_MIGRATE_URL: postgres://postgres@postgres/postgres
    # The addresses that an invitation gives.
    REDOUBT_SETTINGS: |
      [addresses]
      freeze = "${REDOUBT_HOST:-127.0.0.1}:7401"
      ledger = "${REDOUBT_HOST:-127.0.0.1}:7402"
      release = "${REDOUBT_HOST:-127.0.0.1}:7403"
      gateway = "${REDOUBT_HOST:-127.0.0.1}:7404"
      egress = "${REDOUBT_HOST:-127.0.0.1}:7405"
      runner = "${REDOUBT_HOST:-127.0.0.1}:7406"
      quota = "${REDOUBT_HOST:-127.0.0.1}:7407"
      monitor = "${REDOUBT_HOST:-127.0.0.1}:7408"
    REDOUBT_SETTINGS_USER: ${REDOUBT_EXTRA_SETTINGS:-}
  volumes:
    - setup:/homes/setup
    - passwords:/homes/postgres
    - freeze:/homes/freeze
    - ledger:/homes/ledger
    - release:/homes/release
    - gateway:/homes/gateway
    - egress:/homes/egress
    - runner:/homes/runner
    - quota:/homes/quota
    - monitor:/homes/monitor

services:
  # Makes the keys and passwords, gives each service its own, and exits.
  setup:
    <<: *job
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args:
        BUILD_IMAGE: ${REDOUBT_BUILD_IMAGE:-rust:1-bookworm}
        BASE_IMAGE: ${REDOUBT_BASE_IMAGE:-debian:bookworm-slim}
    command: [setup]
    network_mode: none

  postgres:
    <<: *locked
    image: ${REDOUBT_POSTGRES_IMAGE:-postgres:17-bookworm}
    restart: unless-stopped
    user: postgres
    stop_signal: SIGINT
    environment: { PGDATA: /var/lib/postgresql/data/main }
    # The database is made aside and renamed, so that an interrupted first start is made again.
    entrypoint: [sh, -euc]
    command:
      - |
        if [ ! -d "$$PGDATA" ]; then
          rm -rf "$$PGDATA.new"
          initdb -D "$$PGDATA.new" -U postgres --pwfile=/passwords/postgres \
            --auth=scram-sha-256 --encoding=UTF8 --locale=C
          mv "$$PGDATA.new" "$$PGDATA"
        fi
        echo 'hostssl all all all scram-sha-256' >"$$PGDATA/pg_hba.conf"
        install -m 600 /passwords/server.pem "$$PGDATA/server.pem"
        exec postgres -c listen_addresses='*' -c unix_socket_directories= \
          -c ssl=on -c ssl_cert_file=server.pem -c ssl_key_file=server.pem
    healthcheck: { <<: *often, test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres] }
    networks: [database]
    volumes: ["postgres:/var/lib/postgresql/data", "passwords:/passwords:ro"]
    depends_on: { setup: { condition: service_completed_successfully } }

  # Brings the schema up to date, sets the roles' passwords, and exits.
  migrate:
    <<: *job
    command: [migrate]
    networks: [database]
    depends_on: { postgres: { condition: service_started } }

  # For `docker compose run`: the first invitation, backups and restores.
  admin:
    <<: *job
    profiles: [admin]
    # As the runner does, it keeps its rights over other users' files: kept homes are in a backup.
    user: "0:0"
    cap_add: [SETUID, SETGID, CHOWN, DAC_OVERRIDE, FOWNER]
    entrypoint:
      - setpriv
      - --reuid=10001
      - --regid=10001
      - --clear-groups
      - --inh-caps=+chown,+dac_override,+fowner
      - --ambient-caps=+chown,+dac_override,+fowner
      - redoubt
    networks: [database]

  freeze:
    <<: *service
    command: [serve, freeze]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, freeze] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.freeze]
        address = "freeze:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7401:7400"]
    networks: [stop]
    volumes: ["freeze:/var/lib/redoubt"]
    depends_on: { setup: { condition: service_completed_successfully } }

  ledger:
    <<: *service
    command: [serve, ledger]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, ledger] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.ledger]
        address = "ledger:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7402:7400"]
    networks: [stop, services, database]
    volumes: ["ledger:/var/lib/redoubt"]
    depends_on: { migrate: { condition: service_completed_successfully } }

  release:
    <<: *service
    command: [serve, release]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, release] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.release]
        address = "release:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7403"
        door = "0.0.0.0:7480"
        public_door = "${REDOUBT_HOST:-127.0.0.1}:7482"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7403:7400", "${REDOUBT_BIND:-127.0.0.1}:7482:7480"]
    networks: [stop, services, database]
    volumes: ["release:/var/lib/redoubt"]
    depends_on: { migrate: { condition: service_completed_successfully } }

  quota:
    <<: *service
    command: [serve, quota]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, quota] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.quota]
        address = "quota:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7407:7400"]
    networks: [stop, services, database]
    volumes: ["quota:/var/lib/redoubt"]
    depends_on: { migrate: { condition: service_completed_successfully } }

  monitor:
    <<: *service
    command: [serve, monitor]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, monitor] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.monitor]
        address = "monitor:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7408:7400"]
    networks: [stop, services]
    volumes: ["monitor:/var/lib/redoubt"]
    depends_on: { setup: { condition: service_completed_successfully } }

  gateway:
    <<: *service
    command: [serve, gateway]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, gateway] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.gateway]
        address = "gateway:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7404"
        door = "0.0.0.0:7480"
        public_door = "${REDOUBT_HOST:-127.0.0.1}:7481"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7404:7400", "${REDOUBT_BIND:-127.0.0.1}:7481:7480"]
    networks: [stop, services]
    volumes: ["gateway:/var/lib/redoubt"]
    depends_on: { setup: { condition: service_completed_successfully } }

  egress:
    <<: *service
    command: [serve, egress]
    healthcheck: { <<: *often, test: [CMD, redoubt, health, egress] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.egress]
        address = "egress:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7405"
        door = "0.0.0.0:7480"
        public_door = "${REDOUBT_HOST:-127.0.0.1}:7480"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7405:7400", "${REDOUBT_BIND:-127.0.0.1}:7480:7480"]
    networks: [stop, services]
    volumes: ["egress:/var/lib/redoubt"]
    depends_on: { setup: { condition: service_completed_successfully } }

  runner:
    <<: *service
    # Root only until it has joined the socket's group, whose number differs from host to host. It
    # keeps the rights over other users' files that it needs to check a grant, and for undo and apply.
    user: "0:0"
    # It does not keep SYS_PTRACE, which only has Docker's filter let it test the workspace's guard.
    cap_add: [SETUID, SETGID, CHOWN, DAC_OVERRIDE, FOWNER, SYS_PTRACE]
    entrypoint: [sh, -c]
    command:
      - >-
        exec setpriv --reuid=10001 --regid=10001 --groups="$$(stat -c %g /var/run/docker.sock)"
        --inh-caps=+chown,+dac_override,+fowner --ambient-caps=+chown,+dac_override,+fowner
        redoubt serve runner
    healthcheck: { <<: *often, test: [CMD, redoubt, health, runner] }
    environment:
      <<: *settings
      REDOUBT_SETTINGS_OWN: |
        [serve.runner]
        address = "runner:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7406"
    ports: ["${REDOUBT_BIND:-127.0.0.1}:7406:7400"]
    networks: [stop, services]
    volumes:
      - runner:/var/lib/redoubt
      - ${REDOUBT_DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # At the host's own path, since Docker is told to mount what the runner has checked.
      - ${REDOUBT_WORKSPACES:-/srv/redoubt}:${REDOUBT_WORKSPACES:-/srv/redoubt}
    depends_on: { setup: { condition: service_completed_successfully } }

networks:
  stop:
  services:
  database: { internal: true }

volumes:
  setup:
  passwords:
  postgres:
  freeze:
  ledger:
  release:
  gateway:
  egress:
  runner:
  quota:
  monitor:
