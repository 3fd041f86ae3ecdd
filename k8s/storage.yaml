# Every pod mounts both, so they need a storage class with ReadWriteMany, such as NFS.
# Add storageClassName if the cluster's default is not one.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lora-serve-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lora-serve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      # The base model (140 GB at 70B), its earlier revisions, and adapters from the Hub.
      storage: 500Gi
