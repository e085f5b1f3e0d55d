# A component, since only a cluster with the Prometheus Operator knows PodMonitors.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - podmonitor.yaml
