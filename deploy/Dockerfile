# From the repository's root:  docker build -f deploy/Dockerfile -t IMAGE .
# Debian, not Alpine: the NVML library that NVIDIA's runtime mounts needs glibc.
FROM python:3.11-slim AS build
WORKDIR /src
COPY LICENSE README.md pyproject.toml ./
COPY exporter exporter
COPY alerts/runbooks alerts/runbooks
COPY dashboards/*.json dashboards/
RUN python -m venv --without-pip /opt/venv \
    && python -m pip --python /opt/venv/bin/python install --no-cache-dir ".[auth]"
COPY deploy/keep-running.sh /opt/venv/bin/keep-running

FROM python:3.11-slim
COPY --from=build /opt/venv /opt/venv
# Group 0 lets root write there too when it runs without CAP_DAC_OVERRIDE.
RUN install -d -o 1000 -g 0 -m 0775 /var/lib/ray-memory-exporter
# NVIDIA_VISIBLE_DEVICES is left to the manifests: NVIDIA's runtime refuses to start a container
# that asks for GPUs on a node without a driver.
ENV PATH=/opt/venv/bin:$PATH XDG_STATE_HOME=/var/lib NVIDIA_DRIVER_CAPABILITIES=utility
# The user and group of Ray's own images.
USER 1000:100
EXPOSE 20265
ENTRYPOINT ["ray-memory-exporter"]
