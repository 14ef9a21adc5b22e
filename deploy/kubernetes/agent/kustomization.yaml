# Edit config.yaml, and then: kubectl apply -k deploy/kubernetes/agent
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# exec.yaml and metrics.yaml may be taken out. Add karpenter.yaml or gpu-shares.yaml if the cluster needs them.
resources: [rbac.yaml, exec.yaml, metrics.yaml, config.yaml, agent.yaml, network-policy.yaml]
images:
  - {name: berth, newName: berth, newTag: latest} # Where this cluster pulls your build from.
