# kubectl apply -k THIS_FOLDER. To name your own registry or config, overlay it: see fleet.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - daemonset.yaml
