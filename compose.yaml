# LLAMA_IMAGE=... MODEL_FILE=./model.gguf UPTURN_API_KEY=secret docker compose up
services:
  llama:
    image: ${LLAMA_IMAGE:?Set LLAMA_IMAGE to the server image that llama.cpp publishes for your hardware}
    command: [--model, /model.gguf, --jinja, --host, 0.0.0.0, --port, "8080"]
    volumes:
      - ${MODEL_FILE:?Set MODEL_FILE to the path of a GGUF file}:/model.gguf:ro
    healthcheck:
      test: [CMD, curl, --fail, "http://localhost:8080/health"]
      interval: 5s
      start_period: 10m

  upturn:
    build: .
    command: [--engine, "http://llama:8080"]
    environment:
      UPTURN_API_KEY: ${UPTURN_API_KEY:?Set UPTURN_API_KEY to the key that clients must send}
    ports: ["8000:8000"]
    volumes: ["counts:/cache"]
    depends_on:
      llama:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 10m

volumes:
  counts:
