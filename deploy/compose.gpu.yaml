# The same on an NVIDIA GPU:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  slotwise:
    image: slotwise:0.1.0-cuda
    build:
      target: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
