# Edit config.yaml, and then: kubectl apply -k deploy/kubernetes/scheduler
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: berth-scheduler
resources: [namespace.yaml, config.yaml, services.yaml, console.yaml, network-policies.yaml]
images:
  - {name: berth, newName: berth, newTag: latest} # Where this cluster pulls your build from.
