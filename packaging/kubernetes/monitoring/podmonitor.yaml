apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: hugepaged
  namespace: hugepaged
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hugepaged
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    - port: metrics
      # The labels namespace, pod and container name the measured container, and not ours.
      honorLabels: true
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
