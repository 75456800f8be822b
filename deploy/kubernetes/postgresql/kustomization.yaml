# The state is in your PostgreSQL, whose URL is in the Secret `towline-store`, and a standby waits
# on another node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: towline
resources:
  - ../base
  - budget.yaml
patches:
  - path: coordinator.yaml
    target: {kind: StatefulSet, name: towline}
  - path: worker.yaml
