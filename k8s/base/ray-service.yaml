# Four times here must exceed request_timeout (600 s), or a rollout cuts requests short:
# rayClusterDeletionDelaySeconds, HAProxy's hard stop, and a worker's drain and terminationGracePeriodSeconds.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: slotwise
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: slotwise
        route_prefix: /
        import_path: serve_app.cluster.application:build
        args:
          config: /etc/slotwise/config/config.yaml
        deployments:
          # The head is ready before any worker, and would get every ingress replica.
          - name: ingress
            max_replicas_per_node: 1
  upgradeStrategy:
    type: NewCluster
  rayClusterDeletionDelaySeconds: 660
  serveService:
    metadata:
      name: slotwise
      labels:
        app.kubernetes.io/name: slotwise
    spec:
      type: ClusterIP
      ports:
        - name: serve
          port: 8000
  rayClusterConfig:
    rayVersion: 2.61.0
    # Whoever reaches Ray's ports can run code. KubeRay makes a random token for each cluster.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]

    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # keeps models off the head
        object-store-memory: "268435456" # the default, 30% of memory, is better spent on the KV pool
      template:
        metadata:
          labels:
            app.kubernetes.io/instance: slotwise
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          enableServiceLinks: false # the Service would set SLOTWISE_PORT=tcp://...
          terminationGracePeriodSeconds: 60
          securityContext: &pod-security
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          containers:
            - name: ray-head
              image: slotwise
              env:
                - &haproxy {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                - &throughput {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                # That mode would otherwise feed a replica's output to Serve's logger, which drops most of it.
                - &stderr {name: RAY_SERVE_LOG_TO_STDERR, value: "1"}
                # HAProxy reloads as replicas come and go, and cuts older connections after this long.
                - &hard-stop {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "660"}
                # A head is never idle, so it waits all of this after SIGTERM, and its successor waits for it.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "30"}
                # A frozen replica would otherwise hold its GPU for as long as a drain may take.
                - &force-stop {name: RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS, value: "1"}
                - &no-statistics {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - &hub-token
                  name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: slotwise-hub, key: token, optional: true}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 6Gi}
                limits: {memory: 6Gi}
              startupProbe: &node-starts
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 60
              livenessProbe: &node-lives
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
              # Not the proxy's health: KubeRay deploys the application only once the head is ready.
              readinessProbe:
                httpGet: {path: /api/healthz, port: 52365}
                periodSeconds: 5
                timeoutSeconds: 5
                failureThreshold: 10
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities:
                  drop: [ALL]
              # Whole folders, since a file mounted by subPath never sees an update.
              volumeMounts: &mounts
                - {name: model-cache, mountPath: /cache}
                - {name: config, mountPath: /etc/slotwise/config, readOnly: true}
                - {name: tenants, mountPath: /etc/slotwise/tenants, readOnly: true}
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: tmp, mountPath: /tmp}
          volumes: &volumes
            - name: model-cache
              emptyDir: {}
            - name: config
              configMap: {name: slotwise-config}
            # No default: the pods wait until you create this Secret.
            - name: tenants
              secret: {secretName: slotwise-tenants}
            - name: shared-mem
              emptyDir: {medium: Memory, sizeLimit: 1Gi}
            - name: tmp
              emptyDir: {}

    workerGroupSpecs:
      - groupName: models
        minReplicas: 1
        maxReplicas: 1
        rayStartParams:
          object-store-memory: "268435456"
        template:
          metadata:
            labels:
              app.kubernetes.io/instance: slotwise
            annotations:
              slotwise/restart: "0" # change this to start a new cluster
          spec:
            enableServiceLinks: false
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 750
            securityContext: *pod-security
            topologySpreadConstraints:
              - topologyKey: kubernetes.io/hostname
                maxSkew: 1
                whenUnsatisfiable: ScheduleAnyway
                labelSelector:
                  matchLabels: {app.kubernetes.io/instance: slotwise, ray.io/node-type: worker}
            containers:
              - name: ray-worker
                image: slotwise
                env:
                  - *haproxy
                  - *throughput
                  - *stderr
                  - *hard-stop
                  - *force-stop
                  - *no-statistics
                  - *hub-token
                  # After SIGTERM: time to start replicas elsewhere, then to finish the requests here.
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "720"}
                ports:
                  - {name: serve, containerPort: 8000}
                startupProbe: *node-starts
                livenessProbe: *node-lives
                # The proxy's health, so that a draining worker leaves the Service at once.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                  failureThreshold: 1
                securityContext: *container-security
                volumeMounts: *mounts
            volumes: *volumes
