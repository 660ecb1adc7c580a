# Targets: host (the default) is the server, with or without a GPU; agents is the demo's actor and trainer.

# The recipe fetches the CUDA header with pip. The kernels are committed as PTX, so no toolkit is needed.
FROM golang:1.26-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip && rm -rf /var/lib/apt/lists/*
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
# On x86-64 the build fails if the server would have no GPU support, unless this is cpu.
ARG REPLAYRING_BUILD
RUN go tool recipe -need-gpu server bin/replayring

FROM python:3.11-slim-bookworm AS agents
WORKDIR /app
COPY pyproject.toml hatch_build.py README.md LICENSE ./
COPY python/replayring python/replayring
RUN REPLAYRING_BUILD=none pip install --no-cache-dir '.[demo]'
COPY examples examples
ENV OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
USER 65532:65532
ENTRYPOINT ["python", "-m"]
CMD ["examples.cartpole.trainer"]

FROM debian:bookworm-slim AS host
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /data
COPY --from=build /src/bin/replayring /usr/local/bin/replayring
USER 65532:65532
# Beyond loopback the server starts only with REPLAYRING_TOKEN or --insecure.
ENV REPLAYRING_LISTEN=0.0.0.0:7420
# Without --data-dir or --scratch-dir, tables on disk go in the cache folder, and this user has no home.
ENV XDG_CACHE_HOME=/data/cache
# Given a GPU, the NVIDIA container toolkit mounts the driver and its PTX compiler, which is all of CUDA that is needed.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 7420
HEALTHCHECK --interval=5s --start-period=10m CMD ["curl", "--fail", "--silent", "http://127.0.0.1:7420/readyz"]
ENTRYPOINT ["replayring"]
CMD ["serve"]
