apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cmr-gateway
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: cmr-gateway
