apiVersion: v1
kind: Service
metadata: {name: metrics-endpoints}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: metrics}
spec:
  replicas: 2
  serviceName: metrics-endpoints
  podManagementPolicy: Parallel
  selector: {matchLabels: {app.kubernetes.io/name: metrics}}
  template:
    metadata: {labels: {app.kubernetes.io/name: metrics}}
    spec:
      runtimeClassName: tools
      terminationGracePeriodSeconds: 2
      securityContext: {runAsNonRoot: true, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: metrics
          image: tools:test
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [sh, -c, 'echo "workload_running 1" >/tmp/metrics && exec busybox httpd -f -p 9100 -h /tmp']
          readinessProbe: {tcpSocket: {port: 9100}, periodSeconds: 2, timeoutSeconds: 5}
