apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: spanledger
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: spanledger
