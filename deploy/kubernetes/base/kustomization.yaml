# One coordinator on a volume, and its workers. docs/deploying.md tells how to make the two Secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: towline
resources:
  - namespace.yaml
  - coordinator.yaml
  - worker.yaml
