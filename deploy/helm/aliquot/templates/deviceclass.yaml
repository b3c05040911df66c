apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.aliquot.dev
spec:
  selectors:
  - cel:
      expression: device.driver == "gpu.aliquot.dev"
