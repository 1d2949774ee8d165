# Put your keys in .env in the repository's root, and from there:
#   docker compose -f config/compose.yaml up --build
name: sayso
services:
  sayso:
    build:
      context: ..
      dockerfile: config/Dockerfile
    env_file: ../.env
    ports:
      - 127.0.0.1:18088:18088
    volumes:
      - data:/data
      # - ../sayso.toml:/etc/sayso/sayso.toml:ro
    restart: unless-stopped
    stop_grace_period: 45s # Longer than [server] drain and the last replies.
    read_only: true
    tmpfs:
      - /tmp:exec,mode=1777 # Commands build and run programs in their temporary folders.
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
volumes:
  data:
