apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slotwise-valkey
spec:
  serviceName: slotwise-valkey
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: slotwise-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: slotwise-valkey}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: valkey
          image: valkey/valkey:8.1
          command: [valkey-server]
          args: [--dir, /data, --appendonly, "yes", --requirepass, $(VALKEY_PASSWORD)]
          env:
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: slotwise-valkey, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          readinessProbe:
            tcpSocket: {port: valkey}
          livenessProbe:
            tcpSocket: {port: valkey}
            initialDelaySeconds: 30
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: slotwise-valkey
spec:
  selector: {app.kubernetes.io/instance: slotwise-valkey}
  ports:
    - {name: valkey, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slotwise-valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: slotwise-valkey}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: slotwise}
      ports:
        - port: 6379
