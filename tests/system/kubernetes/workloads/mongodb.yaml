apiVersion: v1
kind: Service
metadata: {name: mongo-endpoints}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: mongo}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mongo}
spec:
  replicas: 3
  serviceName: mongo-endpoints
  podManagementPolicy: Parallel
  selector: {matchLabels: {app.kubernetes.io/name: mongo}}
  template:
    metadata: {labels: {app.kubernetes.io/name: mongo}}
    spec:
      runtimeClassName: tools
      terminationGracePeriodSeconds: 2
      securityContext: {runAsNonRoot: true, fsGroup: 65534, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: mongod
          image: tools:test
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          args:
            - mongod
            - --replSet=rs
            - --bind_ip_all
            - --dbpath=/tmp
            - --quiet
            - --wiredTigerCacheSizeGB=0.25
            - --oplogSize=16
            - --setParameter=diagnosticDataCollectionEnabled=false
          readinessProbe: {tcpSocket: {port: 27017}, periodSeconds: 2, timeoutSeconds: 5}
