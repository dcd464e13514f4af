# Any image with cargo, a C compiler, static glibc and the system's root certificates.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /build
COPY . .
# A builder that brings a static binary of its own skips the compiling.
RUN test -x /cmr-gateway || { \
        cargo rustc --release --locked --features kubernetes --bin cmr-gateway -- -C target-feature=+crt-static && \
        cp target/release/cmr-gateway /cmr-gateway; \
    }
RUN mkdir /empty

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build --chown=65532:65532 /empty /tmp
COPY --from=build --chown=65532:65532 /empty /var/cache/cmr-gateway
COPY --from=build /cmr-gateway /usr/local/bin/
ENV CMR_GATEWAY_CONFIG=/etc/cmr-gateway/cmr-gateway.toml
# Without this, glibc returns memory after each large message and faults it in for the next, at twice the cost.
# On AMD processors it would also copy with an instruction that is twelve times as slow at some alignments.
ENV GLIBC_TUNABLES=glibc.malloc.mmap_threshold=4194304:glibc.malloc.trim_threshold=8388608:glibc.cpu.x86_rep_movsb_threshold=16777216
USER 65532:65532
EXPOSE 17070
HEALTHCHECK --interval=5s --timeout=5s CMD ["cmr-gateway", "status", "--ready"]
ENTRYPOINT ["cmr-gateway"]
CMD ["run"]
