apiVersion: v1
kind: Service
metadata:
  name: cmr-gateway
spec:
  type: LoadBalancer
  # Keeps callers' addresses, which allow_from and the limits for each source rely on.
  externalTrafficPolicy: Local
  ports:
    - name: juju
      port: 17070
      targetPort: juju
