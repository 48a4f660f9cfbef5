apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: slotwise-workers
spec:
  # A whole number: maxUnavailable and percentages need an owner that can be scaled, and a RayCluster is none.
  minAvailable: 1
  # A worker without a replica is never ready, and must not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/instance: slotwise, ray.io/node-type: worker}
