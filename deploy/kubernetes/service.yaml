apiVersion: v1
kind: Service
metadata:
  name: spanledger
spec:
  selector:
    app.kubernetes.io/name: spanledger
  ports:
    - {name: otlp-grpc, port: 4317, targetPort: otlp-grpc}
    - {name: otlp-http, port: 4318, targetPort: otlp-http}
---
# A console session is valid on only one collector, so this Service always routes to the first.
apiVersion: v1
kind: Service
metadata:
  name: spanledger-console
spec:
  selector:
    statefulset.kubernetes.io/pod-name: spanledger-0
  ports:
    - {name: console, port: 4319, targetPort: console}
---
# A headless Service that gives each pod the DNS name that its peers use.
apiVersion: v1
kind: Service
metadata:
  name: spanledger-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: spanledger
  ports:
    - {name: console, port: 4319, targetPort: console}
