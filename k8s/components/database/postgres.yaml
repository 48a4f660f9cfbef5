apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: slotwise-postgres
spec:
  serviceName: slotwise-postgres
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/instance: slotwise-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: slotwise-postgres}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: postgres
          image: postgres:17
          # Each ingress and replica opens up to 12 connections, and an upgrade runs two clusters at once.
          args: [-c, max_connections=400, -c, shared_buffers=512MB]
          env:
            - {name: POSTGRES_USER, value: slotwise}
            # A folder within the volume, since initdb refuses one that holds lost+found.
            - {name: PGDATA, value: /var/lib/postgresql/data/pgdata}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: slotwise-postgres, key: password}
          ports:
            - {name: postgres, containerPort: 5432}
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          # Over TCP, since the image's first start runs a temporary server on the socket alone.
          readinessProbe:
            exec:
              command: [pg_isready, --host, 127.0.0.1, --username, slotwise]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: socket, mountPath: /var/run/postgresql}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: socket
          emptyDir: {}
        - name: shared-mem
          emptyDir: {medium: Memory, sizeLimit: 256Mi}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: slotwise-postgres
spec:
  selector: {app.kubernetes.io/instance: slotwise-postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slotwise-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: slotwise-postgres}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: slotwise}
      ports:
        - port: 5432
