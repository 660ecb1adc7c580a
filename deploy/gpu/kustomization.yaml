# The same servers with their tables on a GPU each. The cluster needs NVIDIA's device plugin.
# Trainers in other pods get their batches by HTTP, never by CUDA IPC: see docs/operate/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: statefulset.yaml
