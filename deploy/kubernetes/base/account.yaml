# What `kubernetes.state` needs. `cmr-gateway routes --format kubernetes` prints what exports and imports need.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cmr-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cmr-gateway-state
rules:
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch]
    # The first pod makes these. They are not among the manifests, so `kubectl delete -k` leaves the revocations.
    resourceNames:
      - cmr-gateway-state-access-0
      - cmr-gateway-state-access-1
      - cmr-gateway-state-access-2
      - cmr-gateway-state-access-3
      - cmr-gateway-state-access-4
      - cmr-gateway-state-access-5
      - cmr-gateway-state-access-6
      - cmr-gateway-state-access-7
      - cmr-gateway-state-records-0
      - cmr-gateway-state-records-1
      - cmr-gateway-state-records-2
      - cmr-gateway-state-records-3
      - cmr-gateway-state-records-4
      - cmr-gateway-state-records-5
      - cmr-gateway-state-records-6
      - cmr-gateway-state-records-7
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cmr-gateway-state
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cmr-gateway-state
subjects:
  - kind: ServiceAccount
    name: cmr-gateway
