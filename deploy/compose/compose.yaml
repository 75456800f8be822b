# A coordinator and its workers on one machine, with TLS and role tokens. See docs/production.md.
name: towline

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges]

services:
  coordinator:
    <<: *confined
    image: ${TOWLINE_IMAGE:-towline}
    command:
      - serve
      - --listen=0.0.0.0:7420
      - --http=0.0.0.0:7421
      - --tls-auto
      - --advertise=${TOWLINE_HOST:-127.0.0.1}
      - --worker-join=/etc/towline/worker.join
    ports:
      - ${TOWLINE_HOST:-127.0.0.1}:7420:7420
      - ${TOWLINE_HOST:-127.0.0.1}:7421:7421
    volumes:
      - state:/var/lib/towline
      - join:/etc/towline

  worker:
    <<: *confined
    image: ${TOWLINE_WORKER_IMAGE:-towline-worker}
    command: [worker, --exec, --grace=5m, --probe-socket=/tmp/probe]
    stop_grace_period: 5m30s
    environment:
      TOWLINE_JOIN: /etc/towline/worker.join
      TOWLINE_ADDRESS: coordinator:7420
      HOME: /tmp
    volumes:
      - join:/etc/towline:ro
    # For scratch folders, in which tasks may run the programs that they are sent.
    tmpfs:
      - /tmp:exec,mode=1777
    healthcheck:
      test: [CMD, towline, probe, --ready, /tmp/probe]
      interval: 10s
    deploy:
      replicas: 2
      resources:
        limits:
          # A worker has a slot for each.
          cpus: ${TOWLINE_WORKER_CPUS:-1}

volumes:
  state:
  # It holds only the workers' join file.
  join:
