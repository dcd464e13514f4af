# A charm tells Prometheus the name of each of its pods.
apiVersion: v1
kind: ConfigMap
metadata: {name: prometheus}
data:
  prometheus.yml: |
    scrape_configs:
      - job_name: metrics
        scrape_interval: 2s
        static_configs:
          - targets:
              - metrics-0.metrics-endpoints.app.svc.cluster.local:9100
              - metrics-1.metrics-endpoints.app.svc.cluster.local:9100
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: prometheus}
spec:
  replicas: 1
  serviceName: prometheus-endpoints
  podManagementPolicy: Parallel
  selector: {matchLabels: {app.kubernetes.io/name: prometheus}}
  template:
    metadata: {labels: {app.kubernetes.io/name: prometheus}}
    spec:
      runtimeClassName: tools
      terminationGracePeriodSeconds: 2
      securityContext: {runAsNonRoot: true, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: prometheus
          image: tools:test
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [prometheus, --config.file=/config/prometheus.yml, --storage.tsdb.path=/tmp/data]
          readinessProbe: {tcpSocket: {port: 9090}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts: [{name: config, mountPath: /config}]
      volumes: [{name: config, configMap: {name: prometheus}}]
