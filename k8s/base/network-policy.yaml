# Only the API is open. Egress is left alone, since pods download their models.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: slotwise
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/instance: slotwise}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 8000
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/instance: slotwise}
    # KubeRay deploys and watches the application through Ray's dashboard.
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - port: 8265
