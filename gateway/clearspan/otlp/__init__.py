"""Exports traces to an OpenTelemetry collector.

`exporter` chooses and queues requests in the gateway. `link` passes them to a child process,
`sender`, which converts them to the SDK's spans and sends them with `http_client` or `grpc_client`.
The gateway itself never imports the SDK.
"""
