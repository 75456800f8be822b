# Scales the workers by the backlog. It needs Prometheus, and prometheus-adapter with the rule in
# adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - autoscaler.yaml
