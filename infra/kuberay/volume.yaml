# The workspace, with its settings and the flow state from which a sweep resumes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: plantlab-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 100Gi}
