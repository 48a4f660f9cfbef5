# Keeps Ray's cluster state in Valkey, so that workers serve on while the head pod is replaced.
# Needs the Secret slotwise-valkey.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - valkey.yaml
patches:
  - target: {kind: RayService}
    # No externalStorageNamespace: by default each cluster has its own, which an upgrade depends on.
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: slotwise-valkey:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: slotwise-valkey, key: password}
      - op: add
        path: /spec/excludeHeadPodFromServeSvc
        value: true
