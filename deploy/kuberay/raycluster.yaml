# A RayCluster with the exporter beside the head and each GPU worker. Put your own build of
# deploy/Dockerfile in the place of registry.example.com/... sidecar-patch.yaml explains each line.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: training
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        shareProcessNamespace: true
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray}
        initContainers:
          - name: ray-memory-exporter
            image: registry.example.com/ray-memory-exporter:0.3.0
            restartPolicy: Always
            command: [keep-running, ray-memory-exporter]
            args:
              - --incidents.directory=/var/lib/ray-memory-exporter/incidents
              - --history.directory=/var/lib/ray-memory-exporter/history
            ports:
              - {name: ray-memory, containerPort: 20265}
            env:
              - name: NODE_NAME
                valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: training, key: auth_token, optional: true}}
            resources:
              requests: {cpu: 250m, memory: 256Mi}
              limits: {cpu: 250m, memory: 256Mi}
            securityContext:
              runAsUser: 1000
              runAsGroup: 100
              runAsNonRoot: true
              capabilities: {drop: [ALL]}
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              seccompProfile: {type: RuntimeDefault}
            volumeMounts:
              - {name: ray-logs, mountPath: /tmp/ray, readOnly: true}
              - {name: ray-memory-state, mountPath: /var/lib/ray-memory-exporter}
        volumes:
          - {name: ray-logs, emptyDir: {}}
          - {name: ray-memory-state, emptyDir: {}}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          # GPU Operator 25.10 and later give the sidecar NVML only with this, unless NRI is on.
          # runtimeClassName: nvidia
          shareProcessNamespace: true
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0-gpu
              resources:
                requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
              volumeMounts:
                - {name: ray-logs, mountPath: /tmp/ray}
          initContainers:
            - name: ray-memory-exporter
              image: registry.example.com/ray-memory-exporter:0.3.0
              restartPolicy: Always
              command: [keep-running, ray-memory-exporter]
              args:
                - --incidents.directory=/var/lib/ray-memory-exporter/incidents
                - --history.directory=/var/lib/ray-memory-exporter/history
                - --ray.address=http://$(FQ_RAY_IP):8265
              ports:
                - {name: ray-memory, containerPort: 20265}
              env:
                - name: NODE_NAME
                  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: training, key: auth_token, optional: true}}
                - {name: NVIDIA_VISIBLE_DEVICES, value: all}
                - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
              resources:
                requests: {cpu: 250m, memory: 256Mi}
                limits: {cpu: 250m, memory: 256Mi}
              securityContext:
                runAsUser: 1000
                runAsGroup: 100
                runAsNonRoot: true
                capabilities: {drop: [ALL]}
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                seccompProfile: {type: RuntimeDefault}
              volumeMounts:
                - {name: ray-logs, mountPath: /tmp/ray, readOnly: true}
                - {name: ray-memory-state, mountPath: /var/lib/ray-memory-exporter}
          volumes:
            - {name: ray-logs, emptyDir: {}}
            - {name: ray-memory-state, emptyDir: {}}
