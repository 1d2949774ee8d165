# Two nodes behind one address. Put your keys in .env in the repository's root, with a
# DATABASE_PASSWORD of letters and digits, and from there:
#   docker compose --env-file .env -f config/compose.cluster.yaml up --build
name: sayso-cluster

x-node: &node
  extends:
    file: compose.yaml
    service: sayso
  environment:
    SAYSO_DATABASE_URL: postgresql://sayso:${DATABASE_PASSWORD:?put it in .env}@postgres/sayso
    SAYSO_REDIS_URL: redis://redis:6379/0
  depends_on:
    postgres:
      condition: service_healthy
    redis:
      condition: service_started

services:
  one:
    <<: *node
    hostname: one
    ports: !reset []
  two:
    <<: *node
    hostname: two
    ports: !reset []
  balancer:
    image: caddy:2
    ports:
      - 127.0.0.1:18088:18088
    configs:
      - source: caddy
        target: /etc/caddy/Caddyfile
    restart: unless-stopped
  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: sayso
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD}
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sayso]
      interval: 2s
      retries: 30
    volumes:
      - postgres:/var/lib/postgresql/data
    restart: unless-stopped
  redis:
    image: redis:7
    command: [redis-server, --save, ""] # It holds nothing that needs keeping.
    restart: unless-stopped

configs:
  caddy:
    # Not /readyz: a node whose chat platform is down still serves the web.
    content: |
      :18088 {
      	reverse_proxy one:18088 two:18088 {
      		lb_try_duration 10s
      		health_uri /healthz
      		health_interval 2s
      	}
      }

volumes:
  data: # Both nodes' data_dir.
  postgres:
