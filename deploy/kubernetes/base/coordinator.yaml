apiVersion: v1
kind: Service
metadata:
  name: towline
  labels:
    app.kubernetes.io/name: towline-coordinator
spec:
  # Each coordinator has a name of its own, and callers find out which one is active.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: towline-coordinator
  ports:
    - {name: grpc, port: 7420}
    - {name: https, port: 7421}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: towline
spec:
  serviceName: towline
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: towline-coordinator
  template:
    metadata:
      labels:
        app.kubernetes.io/name: towline-coordinator
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: coordinator
          image: towline
          args:
            - serve
            - --listen=0.0.0.0:7420
            - --http=0.0.0.0:7421
            - --tls-auto
            - --credentials=/etc/towline
            - --data=/var/lib/towline/data
          ports:
            - {name: grpc, containerPort: 7420}
            - {name: https, containerPort: 7421}
          # The port opens once the store has been read, for which this allows ten minutes.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: credentials, mountPath: /etc/towline, readOnly: true}
            - {name: data, mountPath: /var/lib/towline/data}
      volumes:
        - name: credentials
          secret: {secretName: towline-coordinator, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
