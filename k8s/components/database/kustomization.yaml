# PostgreSQL, for usage reports, budgets, keys made over HTTP and batches. Needs the Secret slotwise-postgres.
# For a database that you already have, leave out postgres.yaml and change the URL.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - postgres.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: &url {name: SLOTWISE_DATABASE, value: "postgresql://slotwise@slotwise-postgres/slotwise"}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: &password
          name: PGPASSWORD
          valueFrom:
            secretKeyRef: {name: slotwise-postgres, key: password}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: *url
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: *password
