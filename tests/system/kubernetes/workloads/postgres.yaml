# Juju gives a Service the port 65535 until the charm opens one. So pg-primary's ClusterIP does not answer on 5432.
apiVersion: v1
kind: Service
metadata: {name: pg-primary}
spec:
  selector: {app.kubernetes.io/name: pg}
  ports: [{name: placeholder, port: 65535}]
---
apiVersion: v1
kind: Service
metadata: {name: pg-endpoints}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: pg}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: pg}
spec:
  replicas: 1
  serviceName: pg-endpoints
  podManagementPolicy: Parallel
  selector: {matchLabels: {app.kubernetes.io/name: pg}}
  template:
    metadata: {labels: {app.kubernetes.io/name: pg}}
    spec:
      runtimeClassName: tools
      terminationGracePeriodSeconds: 2
      securityContext: {runAsNonRoot: true, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: postgres
          image: tools:test
          resources: {requests: {cpu: 100m}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [/opt/tests/kubernetes/workloads/postgres, /tmp/data, /tls]
          readinessProbe: {tcpSocket: {port: 5432}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts: [{name: tls, mountPath: /tls}]
      volumes: [{name: tls, secret: {secretName: pg-tls, defaultMode: 0440}}]
