# docker compose up --build, then open http://localhost:3000 (instance A) or http://localhost:3001 (instance B).
x-demo: &demo
  build: .
  # Nest ends by raising its signal again, which process 1 would ignore.
  init: true
  depends_on:
    redis:
      condition: service_healthy

services:
  redis:
    image: redis:7-alpine
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 1s
      retries: 30

  demo-a:
    <<: *demo
    environment:
      INSTANCE: A
      REDIS_URL: redis://redis:6379
      PEER_URL: http://demo-b:3000
    ports:
      - '127.0.0.1:3000:3000'

  demo-b:
    <<: *demo
    environment:
      INSTANCE: B
      REDIS_URL: redis://redis:6379
      PEER_URL: http://demo-a:3000
    ports:
      - '127.0.0.1:3001:3000'
