# The server, Apache Kafka, and the CartPole demo with one actor on HTTP and one on Kafka.
#
#   export REPLAYRING_TOKEN=$(openssl rand -hex 16)
#   docker compose up --build --exit-code-from trainer
#   docker compose --profile gpu up --build --exit-code-from trainer
#
# A service that reserves a GPU cannot start without one, so only the gpu profile does.
name: replayring

x-token: &token
  REPLAYRING_TOKEN: ${REPLAYRING_TOKEN:?set it to a secret of your choice}

x-server: &server
  build: {context: ., target: host}
  command: [serve, --config=/etc/replayring/server.yaml, --data-dir=/data]
  ports: ["127.0.0.1:7420:7420"]
  networks:
    default:
      aliases: [replayring]
  volumes:
    - ./examples/cartpole/server.yaml:/etc/replayring/server.yaml:ro
    - replay:/data
  stop_grace_period: 1m

x-agent: &agent
  build: {context: ., target: agents}
  environment: *token
  init: true
  depends_on:
    kafka: {condition: service_healthy}
    server: {condition: service_healthy, required: false}
    server-gpu: {condition: service_healthy, required: false}

services:
  server:
    <<: *server
    # The empty profile is active when none is named, so the gpu profile replaces this service.
    profiles: ["", cpu]
    environment:
      <<: *token
      REPLAYRING_DEVICE: ${REPLAYRING_DEVICE:-auto}
      # NVIDIA's runtime then passes the GPUs in, where it is Docker's default. Other runtimes ignore this.
      NVIDIA_VISIBLE_DEVICES: all

  server-gpu:
    <<: *server
    profiles: [gpu]
    environment:
      <<: *token
      REPLAYRING_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  # Reachable only inside this project's network. The first record creates the topic.
  kafka:
    image: apache/kafka:4.4.0
    environment:
      CLUSTER_ID: cmVwbGF5cmluZy1rYWZrYQ
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:9092", --list]
      interval: 15s
      timeout: 30s
      start_period: 2m

  actor-http:
    <<: *agent
    command: [examples.cartpole.actor, "--url=http://replayring:7420", --seed=1]

  actor-kafka:
    <<: *agent
    command: [examples.cartpole.actor, "--url=http://replayring:7420", --seed=2, "--brokers=kafka:9092"]

  trainer:
    <<: *agent
    command: [examples.cartpole.trainer, "--url=http://replayring:7420"]

volumes:
  replay:
  kafka:
