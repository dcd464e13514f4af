# An importer: see docs/guide/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - ../base

labels:
  - pairs:
      app.kubernetes.io/name: cmr-gateway
    includeSelectors: true
  # The imported Services select this. Its value is `importer.name`.
  - pairs:
      cmr-gateway/importer: cmr-gateway
    includeTemplates: true

configMapGenerator:
  - name: cmr-gateway
    files:
      - cmr-gateway.toml
    options:
      # With a fixed name, running pods reload an edit. A new name would restart them.
      disableNameSuffixHash: true
