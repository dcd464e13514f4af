# What every role shares. `../apply` makes the Secrets apart from this, so that no key is committed.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - account.yaml
  - deployment.yaml
  - disruption-budget.yaml
  - replicas.yaml

images:
  # Set newName to where you pushed the image that the Dockerfile builds.
  - name: cmr-gateway
    newTag: 0.2.0
