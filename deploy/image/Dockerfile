# The coordinator and the command line, with no shell. build.sh lays out the files that it copies.
FROM scratch

LABEL org.opencontainers.image.title=Towline \
      org.opencontainers.image.licenses=Apache-2.0

COPY root /
# A new volume takes its owner from the folder that it covers.
COPY --chown=65532:65532 owned /

ENV PATH=/opt/towline/bin HOME=/var/lib/towline XDG_STATE_HOME=/var/lib
# Only here: in an image that runs commands, their libc would load these modules too.
ENV GCONV_PATH=/opt/towline/lib/gconv
USER 65532:65532
WORKDIR /var/lib/towline
EXPOSE 7420 7421
ENTRYPOINT ["towline"]
CMD ["--help"]
