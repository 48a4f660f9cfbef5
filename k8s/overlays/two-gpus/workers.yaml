# One replica a worker: keep the bounds equal to `replicas` in config.yaml, and the GPUs to its
# `tensor_parallel_size`.
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/minReplicas
  value: 1
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/maxReplicas
  value: 2
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "12", memory: 64Gi, nvidia.com/gpu: "2", ephemeral-storage: 100Gi}
    limits: {cpu: "12", memory: 64Gi, nvidia.com/gpu: "2"}
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
# Where GPUs cannot copy to each other directly, NCCL goes through shared memory.
- op: test
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/3/name
  value: shared-mem
- op: replace
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/3/emptyDir/sizeLimit
  value: 8Gi
