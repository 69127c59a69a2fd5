# SHUNTER_API_KEY=secret docker compose -f docker/compose.yaml --profile cpu up
# The other profiles are vulkan (AMD and Intel) and cuda. Run one at a time: they share the port and the data.
# Only this machine can connect. Another address under `ports` opens it to others, past the host's firewall and in
# plain HTTP, so set up TLS first. COMMIT=$(git rev-parse HEAD) tells a build its commit, and EXTRAS=cluster
# adds Dask to the cpu image.
name: shunter

x-service: &service
  environment:
    SHUNTER_API_KEY: ${SHUNTER_API_KEY:?set it to the key that clients must send}
  ports: ["127.0.0.1:8000:8000"]
  volumes:
    - data:/var/lib/shunter
    - cache:/var/cache/shunter
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 310s # Requests in flight have until --timeout.

services:
  cpu:
    <<: *service
    profiles: [cpu]
    image: shunter:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu, args: [COMMIT, EXTRAS]}

  vulkan:
    <<: *service
    profiles: [vulkan]
    image: shunter:vulkan
    build: {context: .., dockerfile: docker/Dockerfile, target: vulkan, args: [COMMIT]}
    devices: ["/dev/dri:/dev/dri"]
    # The host's group for the card: RENDER_GID=$(stat -c %g /dev/dri/renderD128)
    group_add: ["${RENDER_GID:-video}"]

  cuda:
    <<: *service
    profiles: [cuda]
    image: shunter:cuda
    build: {context: .., dockerfile: docker/Dockerfile, target: cuda, args: [COMMIT]}
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

volumes:
  data:
  cache:
