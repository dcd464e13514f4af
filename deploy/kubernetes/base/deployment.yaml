apiVersion: apps/v1
kind: Deployment
metadata:
  name: cmr-gateway
spec:
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "17080"
    spec:
      serviceAccountName: cmr-gateway
      enableServiceLinks: false
      # Longer than the preStop pause and limits.drain_timeout together.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cmr-gateway
      containers:
        - name: gateway
          image: cmr-gateway
          args: [run, --log-format, json]
          env:
            - name: CMR_GATEWAY_CONFIG
              value: /etc/cmr-gateway/cmr-gateway.toml
          ports:
            - name: juju
              containerPort: 17070
            - name: admin
              containerPort: 17080
          livenessProbe:
            httpGet:
              path: /healthz
              port: admin
            timeoutSeconds: 5
          readinessProbe:
            httpGet:
              path: /readyz
              port: admin
            periodSeconds: 2
          lifecycle:
            preStop:
              # Load balancers take a moment to stop sending new connections.
              sleep:
                seconds: 10
          resources:
            requests:
              cpu: 100m
              memory: 128Mi
            limits:
              # Leaves room for limits.max_buffered.
              memory: 1Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          # No subPath: Kubernetes would never update those files.
          volumeMounts:
            - name: config
              mountPath: /etc/cmr-gateway
              readOnly: true
            - name: keys
              mountPath: /etc/cmr-gateway/keys
              readOnly: true
            - name: files
              mountPath: /etc/cmr-gateway/files
              readOnly: true
            - name: state
              mountPath: /var/cache/cmr-gateway
      volumes:
        - name: config
          configMap:
            name: cmr-gateway
        - name: keys
          secret:
            secretName: cmr-gateway-keys
            defaultMode: 0440
        # Invitations, `tls`, and whatever else the configuration names as files/NAME.
        - name: files
          secret:
            secretName: cmr-gateway-files
            defaultMode: 0440
            optional: true
        - name: state
          emptyDir:
            sizeLimit: 16Mi
