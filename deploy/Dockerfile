# For CPUs. From the repository's root: docker build -f deploy/Dockerfile -t clearspan:0.1.0 .
# BASE may be any Debian or Ubuntu image whose `python3` is 3.11 or later and has `venv`.
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
ARG EXTRAS=onnx
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY engines engines
COPY gateway gateway
RUN python3 -m venv /opt/clearspan \
    && /opt/clearspan/bin/pip install --no-cache-dir -c constraints.txt ".[${EXTRAS}]"

FROM ${BASE}
# tini reaps the processes that a killed worker leaves behind.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home --home-dir /var/lib/clearspan clearspan
COPY --from=build /opt/clearspan /opt/clearspan
ENV PATH=/opt/clearspan/bin:$PATH \
    HOME=/var/lib/clearspan \
    CLEARSPAN_STATE_DIR=/var/lib/clearspan/state
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /var/lib/clearspan
EXPOSE 8000 8001 8002 8003
ENTRYPOINT ["tini", "--", "clearspan"]
CMD ["serve", "--model-repository", "/models"]
