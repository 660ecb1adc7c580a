apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: replayring
spec:
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: server
          env:
            - {name: REPLAYRING_DEVICE, value: cuda}
          resources:
            limits: {nvidia.com/gpu: "1"}
