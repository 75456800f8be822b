apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: towline-worker
  namespace: towline
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: towline-worker}
  minReplicas: 1
  maxReplicas: 20
  metrics:
    - type: External
      external:
        metric: {name: towline_backlog}
        # Tasks for each pod: one that runs in its slot, and one that waits.
        target: {type: AverageValue, averageValue: "2"}
  behavior:
    scaleDown:
      # Kubernetes does not pick the idle pods, so it should be in no hurry.
      stabilizationWindowSeconds: 600
