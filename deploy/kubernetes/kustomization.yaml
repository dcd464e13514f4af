# The Secret `cmr-gateway-keys` is made apart from this, so that no key is committed: see docs/guide/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - disruption-budget.yaml

labels:
  - pairs:
      app.kubernetes.io/name: cmr-gateway
    includeSelectors: true

images:
  # Set newName to where you pushed the image that the Dockerfile builds.
  - name: cmr-gateway
    newTag: 0.2.0

configMapGenerator:
  - name: cmr-gateway
    files:
      - cmr-gateway.toml
    options:
      # With a fixed name, running pods reload an edit. A new name would restart them.
      disableNameSuffixHash: true
