# hugepaged on every node. It manages the pods that opt in, and observes everything else.
#
# It needs Kubernetes 1.30 or later, for appArmorProfile. `./dev image` builds the image.
# Do not also install the package on the nodes.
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
  # Each pod reloads this once the kubelet has updated its copy, within a minute or so.
  config.toml: |
    version = 1

    [defaults]
    mode = "observe"

    [metrics]
    # On the pod's address, with no authentication. A NetworkPolicy can limit who reaches it.
    listen = "0.0.0.0:9737"

    # A container opts in with this variable in its `env`.
    [[rule]]
    name = "opted-in"
    pod = "*"
    env = "HUGEPAGED=1"

    # Rules can also match `pod = "NAMESPACE/NAME"` and `container = "NAME"`.
    # Give `user` as a number: the image knows no names.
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
  # A daemon that dies as it starts, as of a bad config, stops an update at the first node.
  minReadySeconds: 10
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
      # To see the processes of other pods.
      hostPID: true
      terminationGracePeriodSeconds: 10
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
        kubernetes.io/arch: amd64
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: hugepaged
          image: hugepaged:0.2.0
          args: [--watch]
          securityContext:
            # security.md gives the reason for each. The patched kernel's /dev/mmshim and the
            # page_idle sampler need `privileged: true`: other containers may open no device of
            # the host, and see /sys read-only.
            capabilities:
              drop: [ALL]
              add: [SYS_NICE, SYS_PTRACE, DAC_READ_SEARCH, SYS_ADMIN, FOWNER]
            # Root owns /proc/kpageflags, and a container of another user gets no capabilities.
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The default profiles keep a container from the node's other processes.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
            # The default filter refuses move_pages, which a node with several NUMA nodes needs.
            seccompProfile:
              type: Unconfined
          ports:
            - name: metrics
              containerPort: 9737
          # Not --check: neither a restart nor a stalled update cures the problems that it reports.
          startupProbe:
            exec: &status
              command: [hugepagectl, status]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 30
          livenessProbe:
            exec: *status
            periodSeconds: 20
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
        # For the memory limits of other pods.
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
