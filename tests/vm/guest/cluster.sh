# shellcheck shell=bash
# A one-node Kubernetes cluster, whose parts are services of the guest's systemd. The guest has no
# network, so one token serves for all of them.

NODE_IP=10.0.0.1 API=https://10.0.0.1:6443 TOKEN=lab
export KUBECONFIG=/etc/kubernetes/kubeconfig

# Under emulation, kubectl takes seconds to start.
api() { curl --fail --silent --insecure --header "Authorization: Bearer $TOKEN" "$API$1"; }

# holds PATH FILTER: whether jq's filter holds for the API's object.
holds() { api "$1" | jq --exit-status "$2"; }

start_service() {
    systemd-run --quiet --unit "lab-$1" --setenv PATH --property Delegate=yes "$(command -v "$1")" "${@:2}"
}

prepare_node() {
    /sbin/modprobe --dirname "$HUGEPAGED_LAB_KERNEL_DIR" --all veth dummy
    hostname node
    ip link set lo up
    ip link add lab type dummy
    ip address add "$NODE_IP/24" dev lab
    ip link set lab up
    : >/etc/resolv.conf
    mkdir -p /etc/{kubernetes,containerd,cni/net.d} /var/lib/{containerd,kubelet}
    # The guest's root is an overlay, which cannot hold the layers of another.
    mount -t tmpfs images /var/lib/containerd
    mount -t tmpfs pods /var/lib/kubelet
    mount --make-rshared /
}

# start_containerd CNI_PLUGINS IMAGE...
start_containerd() {
    cat >/etc/cni/net.d/lab.conflist <<'END'
{"cniVersion": "0.4.0", "name": "lab", "plugins": [{"type": "ptp",
 "ipam": {"type": "host-local", "subnet": "10.1.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/workload:1"
cni.bin_dir = "$1"
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true }
END
    start_service containerd
    wait_until ctr version
    local image
    for image in "${@:2}"; do
        ctr --namespace k8s.io images import "$image"
    done
}

start_control_plane() {
    local folder=/etc/kubernetes
    openssl ecparam -name prime256v1 -genkey -noout -out $folder/key
    openssl req -x509 -key $folder/key -subj /CN=node -out $folder/certificate
    echo "$TOKEN,admin,admin,system:masters" >$folder/tokens
    cat >"$KUBECONFIG" <<END
{apiVersion: v1, kind: Config, current-context: lab, users: [{name: lab, user: {token: $TOKEN}}],
 clusters: [{name: lab, cluster: {server: "$API", insecure-skip-tls-verify: true}}],
 contexts: [{name: lab, context: {cluster: lab, user: lab}}]}
END
    start_service etcd --data-dir /run/etcd --logger zap --log-level error --heartbeat-interval 1000 --election-timeout 5000
    start_service kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $NODE_IP \
        --tls-cert-file $folder/certificate --tls-private-key-file $folder/key --token-auth-file $folder/tokens \
        --service-account-{key,signing-key}-file=$folder/key --service-account-issuer lab \
        --service-cluster-ip-range 10.2.0.0/24 --kubelet-preferred-address-types InternalIP \
        --enable-priority-and-fairness=false
    wait_until api /readyz
    local client=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
    start_service kube-scheduler "${client[@]}"
    start_service kube-controller-manager "${client[@]}" \
        --controllers daemonset,garbagecollector,namespace,serviceaccount,nodelifecycle --node-monitor-grace-period 10m
}

start_kubelet() {
    cat >/etc/kubernetes/kubelet.yaml <<'END'
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 50Mi}
# How soon a pod gets an edited ConfigMap.
syncFrequency: 15s
END
    start_service kubelet --config /etc/kubernetes/kubelet.yaml --kubeconfig "$KUBECONFIG" --node-ip $NODE_IP
    wait_until holds /api/v1/nodes/node '.status.conditions[] | select(.type == "Ready") | .status == "True"'
}
