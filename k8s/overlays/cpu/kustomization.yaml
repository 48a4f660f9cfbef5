apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: slotwise
resources:
  - ../../base
# components:
#   - ../../components/database
#   - ../../components/monitoring
#   - ../../components/head-recovery
#   - ../../components/shared-model-cache
images:
  - name: slotwise
    newName: slotwise # where you pushed the image
    newTag: 0.1.0-cpu
configMapGenerator:
  - name: slotwise-config
    files: [config.yaml]
    options: {disableNameSuffixHash: true} # so that an edit reaches the running pods
patches:
  - path: workers.yaml
    target: {kind: RayService}
