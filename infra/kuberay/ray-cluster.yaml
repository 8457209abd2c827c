# Needs the KubeRay operator, and the secrets plantlab-client and plantlab-node; see docs/team.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: plantlab
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams: {num-cpus: "0", include-dashboard: "false", disable-usage-stats: "true"}
    template:
      spec:
        automountServiceAccountToken: false
        securityContext: &user
          runAsNonRoot: true
          fsGroup: 1000
          # Or each mount would make the workspace's private files readable by the group.
          fsGroupChangePolicy: OnRootMismatch
          seccompProfile: {type: RuntimeDefault}
        # A flow must be on a node, so its container shares Ray's processes and sockets.
        shareProcessNamespace: true
        containers:
          - name: ray
            image: &image registry.example.com/plantlab:0.11.0
            securityContext: &confined
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            envFrom: [&node {secretRef: {name: plantlab-node}}]
            # Named again because KubeRay gives its init container `env`, but not `envFrom`.
            env: &token
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: plantlab-node, key: RAY_AUTH_TOKEN}}
            ports: [{name: gcs-server, containerPort: 6379}]
            resources:
              requests: {cpu: "1", memory: 4Gi}
              limits: {memory: 4Gi}
            volumeMounts: &mounts
              - {name: data, mountPath: /data}
              - {name: ray, mountPath: /tmp/ray}
            # KubeRay's own probes ask the dashboard, which the image leaves out.
            startupProbe: {tcpSocket: {port: 6379}, failureThreshold: 30}
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, failureThreshold: 12}
          - name: prefect-worker
            image: *image
            command: [python, /opt/plantlab/infra/worker.py]
            securityContext: *confined
            envFrom: [*node, {secretRef: {name: plantlab-client}}]
            env: [{name: RAY_ADDRESS, value: auto}]
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            volumeMounts: *mounts
            startupProbe:
              exec: &polling {command: [wget, -qO/dev/null, "http://127.0.0.1:4280/health"]}
              failureThreshold: 30
              timeoutSeconds: 5
            # A restart ends the running sweep, so ten minutes without Prefect's server are allowed.
            livenessProbe: {exec: *polling, failureThreshold: 60, timeoutSeconds: 5}
        volumes:
          - {name: data, persistentVolumeClaim: {claimName: plantlab-data}}
          - {name: ray, emptyDir: {}}
  workerGroupSpecs:
    # To scale from zero, set `minReplicas: 0`, `enableInTreeAutoscaling: true` in `spec`, and the
    # head's `automountServiceAccountToken: true`.
    - groupName: trials
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {node-manager-port: "6380"}
      template:
        spec:
          automountServiceAccountToken: false
          securityContext: *user
          containers:
            - name: ray
              image: *image
              securityContext: *confined
              envFrom: [*node]
              env: *token
              resources:
                limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"} # for CPUs, drop the last
              volumeMounts: [{name: cache, mountPath: /data}]
              startupProbe: {tcpSocket: {port: 6380}, failureThreshold: 30}
              readinessProbe: {tcpSocket: {port: 6380}}
              livenessProbe: {tcpSocket: {port: 6380}, failureThreshold: 12}
          volumes: [{name: cache, emptyDir: {}}]
