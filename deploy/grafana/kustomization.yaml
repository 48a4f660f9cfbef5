# Part of k8s/components/monitoring. It lies here because Kustomize reads no file above its own folder.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: slotwise-dashboards
    files:
      - dashboards/slotwise-service.json
      - dashboards/slotwise-slots.json
      - dashboards/slotwise-tenants.json
    options:
      disableNameSuffixHash: true
      labels:
        grafana_dashboard: "1"
