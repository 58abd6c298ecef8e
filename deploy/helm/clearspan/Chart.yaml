apiVersion: v2
name: clearspan
description: Gateways and GPU engine pools that serve Triton model repositories and trace every request.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
