# Apply this with `kubectl apply -f`. A pod with `runtimeClassName: ringlet` then runs in a VM of its own.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: ringlet
# The runtime's name in each node's containerd.toml.
handler: ringlet
# What a pod's VM takes besides its containers. Kubernetes adds it to the pod's requests and limits.
overhead:
  podFixed:
    memory: 160Mi
