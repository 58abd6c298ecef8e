"""OpenTelemetry export. Only the sender, which is a process of its own, imports the SDK."""
