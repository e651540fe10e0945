# Build from the repository root: docker build --file deploy/Dockerfile --tag spanledger .
FROM python:3.15-slim AS build
COPY . /source
RUN python -m venv /opt/spanledger \
    && /opt/spanledger/bin/pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt /source

FROM python:3.15-slim
RUN groupadd --gid 10001 spanledger \
    && useradd --uid 10001 --gid 10001 --home-dir /var/lib/spanledger --no-create-home spanledger \
    && install --directory --owner 10001 --group 10001 --mode 0700 /var/lib/spanledger
COPY --from=build /opt/spanledger /opt/spanledger

# The data directory is a subdirectory, because the root of a mounted volume may belong to another user.
# The server listens on all interfaces, so telemetry always requires a token.
ENV PATH=/opt/spanledger/bin:$PATH \
    SPANLEDGER_DATA_DIR=/var/lib/spanledger/data \
    SPANLEDGER_LISTEN_GRPC=0.0.0.0:4317 \
    SPANLEDGER_LISTEN_HTTP=0.0.0.0:4318 \
    SPANLEDGER_LISTEN_CONSOLE=0.0.0.0:4319
USER 10001:10001
WORKDIR /var/lib/spanledger
VOLUME /var/lib/spanledger
EXPOSE 4317 4318 4319
ENTRYPOINT ["spanledger"]
CMD ["serve"]
