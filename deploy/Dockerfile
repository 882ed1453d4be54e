# From the repository's root: docker build -f deploy/Dockerfile -t ringkeep .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin ringkeep

FROM debian:bookworm-slim
RUN useradd --system --uid 7400 ringkeep && install -d -o ringkeep /data /certs
COPY --from=build /source/target/release/ringkeep /usr/local/bin/
USER ringkeep
ENV RINGKEEP_DATA_DIR=/data RINGKEEP_LISTEN=0.0.0.0:7400 \
    RINGKEEP_RESP_LISTEN=0.0.0.0:7500 RINGKEEP_HTTP_LISTEN=0.0.0.0:7600
VOLUME /data
EXPOSE 7400 7500 7600
ENTRYPOINT ["ringkeep"]
CMD ["serve"]
