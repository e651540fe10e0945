apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spanledger
spec:
  serviceName: spanledger-pods
  replicas: 2  # must equal the length of collectors.urls in spanledger.toml
  selector:
    matchLabels:
      app.kubernetes.io/name: spanledger
  # Never delete a volume automatically: its audit logs are not replicated.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: spanledger
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: spanledger
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch  # otherwise each start would make the key files group-readable
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: spanledger
          image: spanledger
          env:
            - {name: SPANLEDGER_CONFIG, value: /etc/spanledger/spanledger.toml}
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: SPANLEDGER_COLLECTORS_OWN, value: "https://$(POD).spanledger-pods:4319"}
          envFrom:
            - secretRef: {name: spanledger-clickhouse}
          ports:
            - {name: otlp-grpc, containerPort: 4317}
            - {name: otlp-http, containerPort: 4318}
            - {name: console, containerPort: 4319}
          startupProbe:
            httpGet: {path: /healthz, port: console, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: console, scheme: HTTPS}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: console, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:  # keep serving until the Service stops routing to this pod
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/spanledger}
            - {name: settings, mountPath: /etc/spanledger, readOnly: true}
            - {name: tls, mountPath: /etc/spanledger-tls, readOnly: true}
            - {name: collectors, mountPath: /etc/spanledger-collectors, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: spanledger}
        - name: tls
          secret: {secretName: spanledger-tls, defaultMode: 0440}
        - name: collectors
          secret: {secretName: spanledger-collectors, defaultMode: 0440}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
