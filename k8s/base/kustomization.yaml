# Not deployable alone: an overlay adds the image, the workers' size and the ConfigMap slotwise-config.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - ray-service.yaml
  - network-policy.yaml
  - disruption-budget.yaml
