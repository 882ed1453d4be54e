# Three nodes on one machine, for trying Ringkeep out: they check no one, and are published only on
# loopback. From the repository's root:
#
#   docker compose -f deploy/compose.yaml up -d
#   ringkeep put greeting hello --via-proxy --endpoints 127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402
#
# The nodes' own names exist only inside Compose's network, hence --via-proxy.
name: ringkeep

x-node: &node
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  restart: unless-stopped
  environment:
    RINGKEEP_PEERS: node1:7400,node2:7400,node3:7400

services:
  node1:
    <<: *node
    command: serve --insecure --advertise node1:7400
    ports: ["127.0.0.1:7400:7400", "127.0.0.1:7500:7500", "127.0.0.1:7600:7600"]
    volumes: ["node1:/data"]
  node2:
    <<: *node
    command: serve --insecure --advertise node2:7400
    ports: ["127.0.0.1:7401:7400", "127.0.0.1:7501:7500", "127.0.0.1:7601:7600"]
    volumes: ["node2:/data"]
  node3:
    <<: *node
    command: serve --insecure --advertise node3:7400
    ports: ["127.0.0.1:7402:7400", "127.0.0.1:7502:7500", "127.0.0.1:7602:7600"]
    volumes: ["node3:/data"]

volumes:
  node1:
  node2:
  node3:
