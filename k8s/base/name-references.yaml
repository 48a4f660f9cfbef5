# The ConfigMap's name ends in a hash of the config. Writing that name into the pods makes each change of
# config a change of cluster, which KubeRay starts beside the old one and uses only once it is healthy.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayService
        path: spec/rayClusterConfig/headGroupSpec/template/spec/volumes/configMap/name
      - kind: RayService
        path: spec/rayClusterConfig/workerGroupSpecs/template/spec/volumes/configMap/name
