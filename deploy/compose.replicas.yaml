# Three replicas of freeze, and two each of ledger, gateway and egress:
#   docker compose -f deploy/compose.yaml -f deploy/compose.replicas.yaml up -d --wait

x-replicas: &replicas
  REDOUBT_SETTINGS_REPLICAS: |
    [addresses]
    freeze = ["freeze:7400", "freeze-2:7400", "freeze-3:7400"]
    ledger = ["ledger:7400", "ledger-2:7400"]
    gateway = ["gateway:7400", "gateway-2:7400"]
    egress = ["egress:7400", "egress-2:7400"]

x-job: &job
  environment:
    REDOUBT_SETTINGS_REPLICAS: |
      [addresses]
      freeze = ["${REDOUBT_HOST:-127.0.0.1}:7401", "${REDOUBT_HOST:-127.0.0.1}:7411", "${REDOUBT_HOST:-127.0.0.1}:7421"]
      ledger = ["${REDOUBT_HOST:-127.0.0.1}:7402", "${REDOUBT_HOST:-127.0.0.1}:7412"]
      gateway = ["${REDOUBT_HOST:-127.0.0.1}:7404", "${REDOUBT_HOST:-127.0.0.1}:7414"]
      egress = ["${REDOUBT_HOST:-127.0.0.1}:7405", "${REDOUBT_HOST:-127.0.0.1}:7415"]
  volumes:
    - freeze-2:/homes/freeze-2
    - freeze-3:/homes/freeze-3
    - ledger-2:/homes/ledger-2
    - gateway-2:/homes/gateway-2
    - egress-2:/homes/egress-2

services:
  setup: *job
  migrate: *job
  admin: *job
  freeze: { environment: *replicas }
  ledger: { environment: *replicas }
  release: { environment: *replicas }
  gateway: { environment: *replicas }
  egress: { environment: *replicas }
  runner: { environment: *replicas }
  quota: { environment: *replicas }
  monitor: { environment: *replicas }

  freeze-2:
    extends: { file: compose.yaml, service: freeze }
    environment:
      <<: *replicas
      REDOUBT_SETTINGS_OWN: |
        [serve.freeze]
        address = "freeze-2:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: !override ["${REDOUBT_BIND:-127.0.0.1}:7411:7400"]
    volumes: !override ["freeze-2:/var/lib/redoubt"]

  freeze-3:
    extends: { file: compose.yaml, service: freeze }
    environment:
      <<: *replicas
      REDOUBT_SETTINGS_OWN: |
        [serve.freeze]
        address = "freeze-3:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: !override ["${REDOUBT_BIND:-127.0.0.1}:7421:7400"]
    volumes: !override ["freeze-3:/var/lib/redoubt"]

  ledger-2:
    extends: { file: compose.yaml, service: ledger }
    environment:
      <<: *replicas
      REDOUBT_SETTINGS_OWN: |
        [serve.ledger]
        address = "ledger-2:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
    ports: !override ["${REDOUBT_BIND:-127.0.0.1}:7412:7400"]
    volumes: !override ["ledger-2:/var/lib/redoubt"]

  gateway-2:
    extends: { file: compose.yaml, service: gateway }
    environment:
      <<: *replicas
      REDOUBT_SETTINGS_OWN: |
        [serve.gateway]
        address = "gateway-2:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7414"
        door = "0.0.0.0:7480"
        public_door = "${REDOUBT_HOST:-127.0.0.1}:7491"
    ports: !override ["${REDOUBT_BIND:-127.0.0.1}:7414:7400", "${REDOUBT_BIND:-127.0.0.1}:7491:7480"]
    volumes: !override ["gateway-2:/var/lib/redoubt"]

  egress-2:
    extends: { file: compose.yaml, service: egress }
    environment:
      <<: *replicas
      REDOUBT_SETTINGS_OWN: |
        [serve.egress]
        address = "egress-2:7400"
        listen = "0.0.0.0:7400"
        metrics = "0.0.0.0:9464"
        public = "${REDOUBT_HOST:-127.0.0.1}:7415"
        door = "0.0.0.0:7480"
        public_door = "${REDOUBT_HOST:-127.0.0.1}:7490"
    ports: !override ["${REDOUBT_BIND:-127.0.0.1}:7415:7400", "${REDOUBT_BIND:-127.0.0.1}:7490:7480"]
    volumes: !override ["egress-2:/var/lib/redoubt"]

volumes:
  freeze-2:
  freeze-3:
  ledger-2:
  gateway-2:
  egress-2:
