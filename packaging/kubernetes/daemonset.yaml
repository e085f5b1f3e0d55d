# hugepaged on every node, in observe mode. This has not run on a cluster yet.
#
# It needs Kubernetes 1.30 or later, for appArmorProfile. Build the image from
# Containerfile, push it, and name it below. Do not also install the package on the nodes.
apiVersion: v1
kind: Namespace
metadata:
  name: hugepaged
  labels:
    # No stricter level admits hostPID.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: hugepaged
  namespace: hugepaged
data:
  # Apply a change with `kubectl -n hugepaged rollout restart daemonset/hugepaged`, or,
  # once the kubelet has updated the file, with `hugepagectl reload` in each pod.
  config.toml: |
    version = 1

    [defaults]
    mode = "observe"

    [metrics]
    # On the pod's address, with no authentication. A NetworkPolicy can limit who reaches it.
    listen = "0.0.0.0:9737"

    # Rules can also match `pod = "NAMESPACE/NAME"` and `container = "NAME"`.
    # Give `user` as a number: names are looked up in this image.
    #[[rule]]
    #name = "guaranteed-jvms"
    #qos = "guaranteed"
    #exe = "java"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hugepaged
  namespace: hugepaged
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hugepaged
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hugepaged
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9737"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: hugepaged
          image: hugepaged:0.1.0
          securityContext:
            # These suffice for a stock kernel with BTF. The patched kernel's /dev/mmshim and the
            # page_idle sampler need `privileged: true`: other containers may open no device of
            # the host, and see /sys read-only.
            capabilities:
              drop: [ALL]
              add: [SYS_NICE, SYS_PTRACE, DAC_READ_SEARCH, SYS_ADMIN, FOWNER]
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The default profiles keep a container from other containers' processes,
            # and some runtimes' filters lack process_madvise.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            seccompProfile:
              type: Unconfined
          ports:
            - name: metrics
              containerPort: 9737
          # Not --check: a restart cures none of the problems that it reports.
          livenessProbe:
            exec:
              command: [hugepagectl, status]
            initialDelaySeconds: 10
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests:
              cpu: 50m
              memory: 64Mi
          volumeMounts:
            # A folder, since the kubelet never updates a file mounted by subPath.
            - name: config
              mountPath: /etc/hugepaged
              readOnly: true
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
            - name: container-names
              mountPath: /var/log/containers
              readOnly: true
            - name: run
              mountPath: /run/hugepaged
            - name: state
              mountPath: /var/lib/hugepaged
      volumes:
        - name: config
          configMap:
            name: hugepaged
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
        # Only the names of its links are read.
        - name: container-names
          hostPath:
            path: /var/log/containers
            type: DirectoryOrCreate
        # The node's, so that a second daemon there is noticed.
        - name: run
          hostPath:
            path: /run/hugepaged
            type: DirectoryOrCreate
        # The node's, so that a pause outlives the pod.
        - name: state
          hostPath:
            path: /var/lib/hugepaged
            type: DirectoryOrCreate
