# torch.distributed has no authentication, so only the cluster's own pods may connect to its pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: plantlab
spec:
  podSelector: &cluster
    matchLabels: {ray.io/cluster: plantlab}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: *cluster}]
