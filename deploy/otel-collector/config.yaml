# For the OpenTelemetry Collector's contrib distribution. It forwards one tenant's traces and logs.
#
# Spanledger must receive every span, so it has its own pipelines. Use samplers, filters and the batch processor
# only in your other pipelines, which can share the receiver. The batch processor acknowledges data that is only
# in memory, so a crash would lose it.

receivers:
  otlp:
    protocols:
      grpc:
        endpoint: localhost:4317
        max_recv_msg_size_mib: 64
      http:
        endpoint: localhost:4318
        max_request_body_size: 67108864

processors:
  memory_limiter:  # rejects requests when memory is low, so that senders retry
    check_interval: 1s
    limit_percentage: 80
    spike_limit_percentage: 20

exporters:
  otlp_grpc/spanledger:
    endpoint: ${env:SPANLEDGER_ENDPOINT}
    headers:
      authorization: Bearer ${env:SPANLEDGER_INGEST_TOKEN}
    timeout: 30s
    retry_on_failure:
      initial_interval: 1s
      max_interval: 30s
      max_elapsed_time: 0s  # retry indefinitely
    sending_queue:
      storage: file_storage/spanledger
      queue_size: 100000  # in requests; when the queue is full, senders are told to retry
      num_consumers: 4

extensions:
  # The queue contains prompts and results as they were sent. Keep it on a private, encrypted volume.
  file_storage/spanledger:
    directory: /var/lib/otelcol/spanledger
    create_directory: true
    directory_permissions: "0700"
    fsync: true
    # Delivered requests stay in the file's free pages until it is compacted.
    compaction:
      directory: /var/lib/otelcol/spanledger
      on_start: true
      cleanup_on_start: true  # deletes the copy that an interrupted compaction left
      on_rebound: true
      rebound_needed_threshold_mib: 0  # compact a file of any size
      rebound_trigger_threshold_mib: 10  # but not while it holds a larger backlog than this
      check_interval: 1m

service:
  extensions: [file_storage/spanledger]
  pipelines:
    traces/spanledger:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/spanledger]
    logs/spanledger:
      receivers: [otlp]
      processors: [memory_limiter]
      exporters: [otlp_grpc/spanledger]
