# Three clouds on one machine: see docs/guide/deploy.md. The controllers are simulated; the gateways are real.

x-base: &base
  image: cmr-gateway:demo
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-no-gateway: &no-gateway
  <<: *base
  healthcheck: {disable: true}

x-offline: &offline
  <<: *no-gateway
  network_mode: none

x-done: &done {condition: service_completed_successfully}
x-healthy: &healthy {condition: service_healthy}
x-started: &started {condition: service_started}

x-east-node: &east-node
  <<: *no-gateway
  command: sim node --listen 0.0.0.0:17070 --of 10.213.1.10:17070
  depends_on: {east: *healthy}

x-replica: &replica
  <<: *base
  volumes: ["./certs-dev/gateway:/etc/cmr-gateway:ro", "./certs-dev/east:/east:ro"]
  depends_on: {init-gateway: *done}

services:
  # The east cloud: one controller, whose state is in `east` and whose three nodes serve it.
  east:
    <<: *base
    command: >-
      sim offerer --dir /east --uuid ea570000-0000-4000-8000-000000000001 --listen 0.0.0.0:17070
      --offer web.cache --unit-address 10.213.2.50 --macaroon-lifetime 20s
      --lists 10.213.1.11:17070,10.213.2.11:17070,controller-service.controller-east.svc.cluster.local:17070
      --lists 10.213.1.12:17070,10.213.2.12:17070
      --lists 10.213.1.13:17070,10.213.2.13:17070
    healthcheck:
      test: [CMD, cmr-gateway, sim, logins, "--route=127.0.0.1:17070", --ca=/east/ca.pem, --count=1]
      interval: 2s
      start_period: 30s
    volumes: ["./certs-dev/east:/east"]
    networks: {east-ha: {ipv4_address: 10.213.1.10}}
    depends_on: {stage: *done}
  east-1:
    <<: *east-node
    networks: {east-ha: {ipv4_address: 10.213.1.11}, east: {ipv4_address: 10.213.2.11}}
  east-2:
    <<: *east-node
    networks: {east-ha: {ipv4_address: 10.213.1.12}, east: {ipv4_address: 10.213.2.12}}
  east-3:
    <<: *east-node
    networks: {east-ha: {ipv4_address: 10.213.1.13}, east: {ipv4_address: 10.213.2.13}}
  gateway-a:
    <<: *replica
    networks: {east: {ipv4_address: 10.213.2.21}, west: {ipv4_address: 10.213.5.21}}
  gateway-b:
    <<: *replica
    networks: {east: {ipv4_address: 10.213.2.22}, west: {ipv4_address: 10.213.5.22}}
  # An internal network cannot publish a port, so this plain relay carries gateway-a's page out.
  status-page:
    <<: *no-gateway
    command: sim node --listen 0.0.0.0:17080 --of 10.213.2.21:17080
    ports: ["127.0.0.1:${STATUS_PORT:-17080}:17080"]
    networks: [east, published]
    depends_on: {stage: *done}

  # A Kubernetes-like cloud, which nothing can dial into.
  k8s:
    <<: *base
    command: >-
      sim offerer --dir /k8s --uuid c1a50000-0000-4000-8000-000000000002 --listen 0.0.0.0:17070
      --offer db.pg --unit-address 10.152.183.12 --set endpoints=10.152.183.12:5432 --macaroon-lifetime 20s
      --lists controller-service.controller-k8s.svc.cluster.local:17070
    healthcheck:
      test: [CMD, cmr-gateway, sim, logins, "--route=127.0.0.1:17070", --ca=/k8s/ca.pem, --count=1]
      interval: 2s
      start_period: 30s
    volumes: ["./certs-dev/k8s:/k8s"]
    networks: {k8s: {ipv4_address: 10.213.3.10}}
    depends_on: {stage: *done}
  workload:
    <<: *no-gateway
    command: sim workload --listen 0.0.0.0:5432 --greeting "hello from pg/0"
    networks: {k8s: {ipv4_address: 10.213.3.20}}
    depends_on: {stage: *done}
  site:
    <<: *base
    volumes: ["./certs-dev/site:/etc/cmr-gateway:ro", "./certs-dev/k8s:/k8s:ro", "./certs-dev/invitations:/invitations:ro"]
    networks: {k8s: {ipv4_address: 10.213.3.30}, transit: {}}
    depends_on: {init-site: *done, hub: *started, workload: *started}
  hub:
    <<: *base
    volumes: ["./certs-dev/hub:/etc/cmr-gateway:ro"]
    networks: {transit: {ipv4_address: 10.213.4.10}, west: {ipv4_address: 10.213.5.30}}
    depends_on: {init-hub: *done}

  # The west cloud. The routes stand for its DNS records.
  consumer:
    <<: *no-gateway
    command: >-
      sim consumer /offers/cache.offer /offers/pg.offer --unit-address 10.213.5.50 --greet endpoints
      --route gateway.example:17070=10.213.5.21:17070 --route gateway.example:17070=10.213.5.22:17070
      --route hub.example:17070=10.213.5.30:17070 --route hub.example:5432=10.213.5.30:5432
    volumes: ["./certs-dev/offers:/offers:ro"]
    networks: {west: {ipv4_address: 10.213.5.10}}
    depends_on: {grant-east: *done, grant-k8s: *done, gateway-a: *started, gateway-b: *started, site: *started}

  # What the operators would do by hand. Each of these runs once and exits.
  stage:
    <<: *offline
    build:
      context: .
      args: [BUILDER]
    # Root, to hand folders of the checkout to the image's user.
    user: "0"
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    command: sim stage --from /config --into /certs-dev --owner 65532 gateway site hub east k8s invitations offers
    volumes: ["./config/compose:/config:ro", "./certs-dev:/certs-dev"]
  init-gateway:
    <<: *offline
    command: init
    volumes: ["./certs-dev/gateway:/etc/cmr-gateway", "./certs-dev/east:/east:ro"]
    depends_on: {east: *healthy}
  init-hub:
    <<: *offline
    command: init
    volumes: ["./certs-dev/hub:/etc/cmr-gateway"]
    depends_on: {stage: *done}
  invite:
    <<: *offline
    command: invite cluster --output /invitations/cluster.invite --force
    volumes: ["./certs-dev/hub:/etc/cmr-gateway:ro", "./certs-dev/invitations:/invitations"]
    depends_on: {init-hub: *done}
  init-site:
    <<: *offline
    command: init
    volumes: ["./certs-dev/site:/etc/cmr-gateway", "./certs-dev/k8s:/k8s:ro", "./certs-dev/invitations:/invitations:ro"]
    depends_on: {k8s: *healthy, invite: *done}
  grant-east:
    <<: *no-gateway
    command: >-
      grant east:admin/web.cache --user alice --label west --output /offers/cache.offer --force
      --login admin --password-file /east/admin-password
    volumes: ["./certs-dev/gateway:/etc/cmr-gateway:ro", "./certs-dev/east:/east:ro", "./certs-dev/offers:/offers"]
    networks: [east]
    depends_on: {init-gateway: *done, east-1: *started, east-2: *started, east-3: *started}
  grant-k8s:
    <<: *no-gateway
    command: >-
      grant k8s:admin/db.pg --user alice --label west --output /offers/pg.offer --force
      --login admin --password-file /k8s/admin-password
    volumes:
      - ./certs-dev/site:/etc/cmr-gateway:ro
      - ./certs-dev/k8s:/k8s:ro
      - ./certs-dev/invitations:/invitations:ro
      - ./certs-dev/offers:/offers
    networks: [k8s]
    depends_on: {init-site: *done}

networks:
  east-ha: {internal: true, ipam: {config: [{subnet: 10.213.1.0/24}]}}
  east: {internal: true, ipam: {config: [{subnet: 10.213.2.0/24}]}}
  k8s: {internal: true, ipam: {config: [{subnet: 10.213.3.0/24}]}}
  transit: {name: cmr-demo-transit, internal: true, ipam: {config: [{subnet: 10.213.4.0/24}]}}
  west: {internal: true, ipam: {config: [{subnet: 10.213.5.0/24}]}}
  published: {}
