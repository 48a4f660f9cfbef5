# One replica a worker: keep the bounds equal to `replicas` in config.yaml, and num-cpus to `threads`.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas
  value: 2
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 8
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/rayStartParams/num-cpus
  value: "4"
# The fifth core is for Ray, the proxy and an ingress replica.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "5", memory: 12Gi}
    limits: {cpu: "5", memory: 12Gi}
