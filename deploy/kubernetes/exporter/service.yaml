apiVersion: v1
kind: Service
metadata:
  name: cmr-gateway
spec:
  type: LoadBalancer
  # Keeps importers' addresses, which allow_from and the limits for each source rely on.
  externalTrafficPolicy: Local
  ports:
    - name: exports
      port: 17071
