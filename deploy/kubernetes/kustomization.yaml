# Create the secrets spanledger-tls, spanledger-clickhouse and spanledger-collectors first: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [service.yaml, disruption.yaml, statefulset.yaml]
configMapGenerator:
  - name: spanledger
    files: [spanledger.toml]
images:
  - name: spanledger
    newName: registry.example.com/spanledger
    newTag: "0.1.0"
