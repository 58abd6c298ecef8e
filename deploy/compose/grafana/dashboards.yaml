apiVersion: 1
providers:
  - name: clearspan
    folder: clearspan
    type: file
    options: {path: /etc/dashboards}
