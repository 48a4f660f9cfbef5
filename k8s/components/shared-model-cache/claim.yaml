apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: slotwise-model-cache
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
