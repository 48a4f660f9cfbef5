apiVersion: v1
kind: Namespace
metadata:
  name: slotwise
  labels:
    pod-security.kubernetes.io/enforce: restricted
