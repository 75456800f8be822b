apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: towline
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: towline-coordinator
