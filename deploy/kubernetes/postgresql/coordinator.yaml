- {op: replace, path: /spec/replicas, value: 2}

# No volume.
- {op: remove, path: /spec/volumeClaimTemplates}
- {op: test, path: /spec/template/spec/containers/0/volumeMounts/1/name, value: data}
- {op: remove, path: /spec/template/spec/containers/0/volumeMounts/1}
- {op: test, path: /spec/template/spec/containers/0/args/5, value: --data=/var/lib/towline/data}
- {op: remove, path: /spec/template/spec/containers/0/args/5}

- op: add
  path: /spec/template/spec/containers/0/env
  value:
    - name: TOWLINE_STORE
      valueFrom:
        secretKeyRef: {name: towline-store, key: url}

# A standby fails /readyz, and a StatefulSet's roll-out would wait for it for ever.
- {op: replace, path: /spec/template/spec/containers/0/readinessProbe/httpGet/path, value: /healthz}

- op: add
  path: /spec/template/spec/affinity
  value:
    podAntiAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        - topologyKey: kubernetes.io/hostname
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: towline-coordinator
