# Over compose.yaml, on each of two machines: the state is in PostgreSQL, and one of the two
# coordinators is a standby. See docs/production.md.
services:
  coordinator:
    command:
      - serve
      - --listen=0.0.0.0:7420
      - --http=0.0.0.0:7421
      - --tls-auto
      - --credentials=/credentials
      - --worker-join=/etc/towline/worker.join
    environment:
      TOWLINE_STORE: ${TOWLINE_STORE:?give the URL of PostgreSQL}
    volumes:
      - ${TOWLINE_CREDENTIALS:?give the folder that `towline credentials` made}:/credentials:ro

  worker:
    environment:
      # The join file names both coordinators.
      TOWLINE_ADDRESS: ""
