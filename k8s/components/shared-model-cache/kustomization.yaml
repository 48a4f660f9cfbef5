# One cache for all pods, so that a new worker downloads and compiles nothing.
# Needs a storage class that offers ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: test
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0/name
        value: model-cache
      - op: replace
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/0
        value: {name: model-cache, persistentVolumeClaim: {claimName: slotwise-model-cache}}
      - op: replace
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/0
        value: {name: model-cache, persistentVolumeClaim: {claimName: slotwise-model-cache}}
