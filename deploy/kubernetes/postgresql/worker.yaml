apiVersion: apps/v1
kind: Deployment
metadata:
  name: towline-worker
spec:
  template:
    spec:
      containers:
        - name: worker
          env:
            - {name: TOWLINE_ADDRESS, value: "towline-0.towline:7420,towline-1.towline:7420"}
