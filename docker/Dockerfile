# From the repository's root, with the target cpu (the default), vulkan or cuda:
#   docker build -f docker/Dockerfile --target vulkan --build-arg COMMIT="$(git rev-parse HEAD)" -t shunter:vulkan .
# docs/reference/operations.md says how to run each.

# Any Debian or Ubuntu image whose Python is 3.11 or later.
ARG BASE=debian:bookworm-slim

# Debian drops old versions from its archive, so pinned ones would break the build.
# hadolint global ignore=DL3008
FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/shunter
ENV PATH=/opt/shunter/bin:$PATH

# The kernels are compiled once, for every target.
FROM python AS wheel
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/*
# The instruction sets to compile, such as "scalar;avx2". Empty means all.
ARG SETS=""
# For `shunter --version`, since .git stays out of the build.
ARG COMMIT=""
COPY . /src
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel --config-settings "cmake.define.SHUNTER_SETS=${SETS}" \
    --config-settings "cmake.define.SHUNTER_COMMIT=${COMMIT}" /src

FROM python AS service
# Extras beside onnx, such as "cluster" or "cluster,plot".
ARG EXTRAS=""
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir "$(echo /wheel/shunter-*.whl)[onnx${EXTRAS:+,$EXTRAS}]" \
    && useradd --uid 10001 --user-group --create-home shunter \
    && install -d -m 700 -o shunter -g shunter /var/lib/shunter /var/cache/shunter
COPY docker/health.py /opt/shunter/health.py
ENV SHUNTER_DATA_DIR=/var/lib/shunter \
    SHUNTER_CACHE_DIR=/var/cache/shunter \
    XDG_CACHE_HOME=/var/cache/shunter
USER 10001:10001
WORKDIR /home/shunter
VOLUME ["/var/lib/shunter", "/var/cache/shunter"]
EXPOSE 8000
HEALTHCHECK --interval=30s --timeout=5s --start-period=15s CMD ["python3", "-IS", "/opt/shunter/health.py"]
ENTRYPOINT ["shunter"]
CMD ["serve", "--host", "0.0.0.0"]

# Mesa drives AMD and Intel cards. NVIDIA's runtime mounts its own Vulkan driver, but only with the graphics
# capability, and that driver needs libEGL and libXext. Mesa's software device is set aside, so that a container
# without a card says that it has none.
FROM service AS vulkan
USER 0
RUN apt-get update \
    && apt-get install -y --no-install-recommends libegl1 libvulkan1 libxext6 mesa-vulkan-drivers \
    && rm -rf /var/lib/apt/lists/* \
    && mv /usr/share/vulkan/icd.d/lvp_icd*.json /opt/shunter/lavapipe.json \
    && pip install --no-cache-dir "$(echo /wheel/shunter-*.whl)[cluster,vulkan]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
USER 10001:10001

# The extra brings the parts of the toolkit that are used, and NVIDIA's runtime mounts the driver.
FROM service AS cuda
# 12 is for drivers before 580, and cards before Turing.
ARG CUDA=13
USER 0
RUN pip install --no-cache-dir "$(echo /wheel/shunter-*.whl)[cluster,cuda${CUDA}]"
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001

FROM service AS cpu
