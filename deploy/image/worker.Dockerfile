# Makes a worker of an image that has the programs which your tasks run:
#
#   docker build -f worker.Dockerfile --build-arg BASE=YOUR_IMAGE -t towline-worker .
#
# /opt/towline has its own libc, so BASE can be any Linux of the same architecture.
ARG BASE
ARG TOWLINE=towline
FROM ${TOWLINE} AS binary

FROM ${BASE}
COPY --from=binary /opt/towline /opt/towline
ENV PATH=/opt/towline/bin:${PATH}
USER 65532:65532
ENTRYPOINT ["towline"]
CMD ["worker", "--exec"]
