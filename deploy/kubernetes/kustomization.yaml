# A controller's gateway: see docs/guide/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - base
  - service.yaml

labels:
  - pairs:
      app.kubernetes.io/name: cmr-gateway
    includeSelectors: true

configMapGenerator:
  - name: cmr-gateway
    files:
      - cmr-gateway.toml
    options:
      # With a fixed name, running pods reload an edit. A new name would restart them.
      disableNameSuffixHash: true
