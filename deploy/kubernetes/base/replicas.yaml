# The name in `admin.replicas`, through which `status` and `revoke` ask every pod.
apiVersion: v1
kind: Service
metadata:
  name: cmr-gateway-replicas
spec:
  clusterIP: None
  # A draining pod still carries traffic.
  publishNotReadyAddresses: true
  ports:
    - name: admin
      port: 17080
