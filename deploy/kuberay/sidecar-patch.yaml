# What the sidecar adds to each pod template (`template.spec`) of a RayCluster, RayJob or RayService.
# add_sidecar.py merges it into your manifest and fills in what is marked FIT. Or do so by hand.
shareProcessNamespace: true
containers:
  - name: ray # FIT: Ray's own container, the first. It only gains this mount.
    volumeMounts:
      - {name: ray-logs, mountPath: /tmp/ray}
initContainers:
  # A native sidecar (Kubernetes 1.29 or newer): it ends with the pod, and holds no job open.
  # It has no probes, and keep-running keeps the container up, so it leaves the pod's readiness alone.
  # FIT: under gang scheduling it goes into `containers`, with no restartPolicy, to be counted.
  - name: ray-memory-exporter
    image: registry.example.com/ray-memory-exporter:0.3.0 # FIT: your build of deploy/Dockerfile
    restartPolicy: Always
    command: [keep-running, ray-memory-exporter]
    args:
      - --incidents.directory=/var/lib/ray-memory-exporter/incidents
      - --history.directory=/var/lib/ray-memory-exporter/history
      # FIT: only in workers, which ask the head for actors' names. KubeRay sets the variable.
      - --ray.address=http://$(FQ_RAY_IP):8265
    ports:
      - {name: ray-memory, containerPort: 20265}
    env:
      - name: NODE_NAME
        valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
      # FIT: KubeRay names the Secret after the RayCluster. Without it, leave out --ray.address.
      - name: RAY_AUTH_TOKEN
        valueFrom: {secretKeyRef: {name: my-raycluster, key: auth_token, optional: true}}
      # FIT: these two only in pods with GPUs. They give NVML without taking a GPU.
      - {name: NVIDIA_VISIBLE_DEVICES, value: all}
      - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
    resources: # equal, so that a Guaranteed pod stays one
      requests: {cpu: 250m, memory: 256Mi}
      limits: {cpu: 250m, memory: 256Mi}
    securityContext:
      # FIT: both must be Ray's, or its memory limit cannot be read.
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
  # It ends with the pod. To keep incident files, see add_sidecar.py's --incidents-claim.
  - {name: ray-memory-state, emptyDir: {}}
