apiVersion: apps/v1
kind: Deployment
metadata:
  name: towline-worker
spec:
  # With no `replicas` here, applying this again leaves the number to you or to the autoscaler.
  selector:
    matchLabels:
      app.kubernetes.io/name: towline-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: towline-worker
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # Longer than --grace, so that the worker hands back what it could not finish.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: towline-worker
          args: [worker, --exec, --name=$(POD_NAME), --grace=5m, --probe-socket=/tmp/probe]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: TOWLINE_JOIN, value: /etc/towline/worker.join}
            - {name: TOWLINE_ADDRESS, value: "towline-0.towline:7420"}
            - {name: HOME, value: /tmp}
          # A worker without a coordinator is alive, and goes on with its tasks.
          livenessProbe:
            exec:
              command: [towline, probe, /tmp/probe]
            timeoutSeconds: 10
            failureThreshold: 6
          # A roll-out stops at workers that cannot connect.
          readinessProbe:
            exec:
              command: [towline, probe, --ready, /tmp/probe]
            timeoutSeconds: 10
          resources:
            # A slot for each CPU of the limit. Without one it would count all of the node's.
            limits: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: join, mountPath: /etc/towline, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: join
          secret: {secretName: towline-worker, defaultMode: 0440}
        - name: scratch
          emptyDir: {}
---
# Nothing has to connect to a worker.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: towline-worker
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: towline-worker
  policyTypes: [Ingress]
