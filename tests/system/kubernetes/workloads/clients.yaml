# Idle pods to run commands in, spread over the nodes.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: client}
spec:
  replicas: 2
  serviceName: client-endpoints
  podManagementPolicy: Parallel
  selector: {matchLabels: {app.kubernetes.io/name: client}}
  template:
    metadata: {labels: {app.kubernetes.io/name: client}}
    spec:
      runtimeClassName: tools
      terminationGracePeriodSeconds: 2
      securityContext: {runAsNonRoot: true, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: DoNotSchedule
          labelSelector: {matchLabels: {app.kubernetes.io/name: client}}
      containers:
        - name: client
          image: tools:test
          resources: {requests: {cpu: 100m}}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args: [sleep, infinity]
          env: [{name: PGSSLROOTCERT, value: /tls/ca.crt}]
          volumeMounts: [{name: tls, mountPath: /tls}]
      volumes: [{name: tls, configMap: {name: database-ca}}]
