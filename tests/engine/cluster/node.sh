#!/bin/bash
# The first process of the test cluster, which cluster.sh starts in new namespaces. It shuts the
# machine's settings, files and control groups away, and only then starts Kubernetes.
set -euo pipefail

(($$ == 1)) || { echo "Only cluster.sh may start this." >&2; exit 2; }
here=$(dirname "$(realpath "$0")")
folder=$1
name=$2
memory_limit=$((6 << 30))
address=10.96.0.1 # The address of the API server's service, which so needs no kube-proxy.

join_own_cgroup() {
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        mkdir "/sys/fs/cgroup/$name"
        echo $memory_limit > "/sys/fs/cgroup/$name/memory.max"
        echo $$ > "/sys/fs/cgroup/$name/cgroup.procs"
        return
    fi
    for root in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET); do
        mkdir "$root/$name"
        if [[ -e $root/cpuset.cpus ]]; then
            cat "$root/cpuset.cpus" > "$root/$name/cpuset.cpus"
            cat "$root/cpuset.mems" > "$root/$name/cpuset.mems"
        fi
        echo $$ > "$root/$name/cgroup.procs"
    done
    echo $memory_limit > "/sys/fs/cgroup/memory/$name/memory.limit_in_bytes"
    echo 6144 > "/sys/fs/cgroup/cpu/$name/cpu.shares" # Or all its daemons would count as one.
}

# Mounted again in a new cgroup namespace, each hierarchy has the cluster's group as its root.
hide_other_cgroups() {
    local mounts
    mounts=$(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
    while read -r root type options; do
        umount "$root"
        mount --types "$type" --options "$options" "$type" "$root"
        [[ ! -e $root/$name ]]
    done <<< "$mounts"
    if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
        mkdir /sys/fs/cgroup/daemons
        echo $$ > /sys/fs/cgroup/daemons/cgroup.procs
        sed 's/\</+/g' /sys/fs/cgroup/cgroup.controllers > /sys/fs/cgroup/cgroup.subtree_control
    fi
}

make_network() {
    hostname localhost
    ip link set lo up
    ip address add $address/32 dev lo
    echo 1 > /proc/sys/net/ipv4/ip_forward # This namespace's own.
}

protect_sysctls() {
    mount --bind --options ro /proc/sys /proc/sys
    # KubeletInUserNamespace forgives a failed write only in a user namespace. So the kubelet is
    # shown plain files with the values that it wants, and writes nothing.
    for wanted in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
        kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
        file=$(mktemp "$folder/sysctl.XXXX")
        echo "${wanted#*=}" > "$file"
        mount --bind --options ro "$file" "/proc/sys/${wanted%=*}"
    done
    [[ ! -w /proc/sys/vm/swappiness ]]
}

protect_files() {
    mount --bind "$folder" "$folder"
    for path in /run /var/lib /var/log; do
        mkdir -p "$folder/root$path"
        mount --bind "$folder/root$path" $path
    done
    mount --options remount,bind,ro /sys
    mount --options remount,bind,ro /
    mount --make-rshared / # These are private copies by now, so nothing reaches the machine.
    mkdir "$folder/tmp"
    export TMPDIR=$folder/tmp
}

configure() {
    mkdir "$folder/cni" "$folder/plugins"
    ln -s /usr/lib/cni/{ptp,host-local,loopback} "$folder/plugins"
    python=$(python3 -c 'import sys; print(sys.executable)')
    printf '#!/bin/sh\nexec %s -IS %s %s\n' "$python" "$here/policy.py" "$folder" \
        > "$folder/plugins/policy"
    chmod +x "$folder/plugins/policy"
    cat > "$folder/cni/pods.conflist" << END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.244.0.0/24",
                           "routes": [{"dst": "0.0.0.0/0"}]}},
  {"type": "policy"}]}
END
    cat > "$folder/containerd.toml" << END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/$name-pause:latest"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {bin_dir = "$folder/plugins", conf_dir = "$folder/cni"}
END
    cat > "$folder/registry.yaml" << END
version: 0.1
storage: {filesystem: {rootdirectory: /var/lib/registry}}
http: {addr: "127.0.0.1:5000"}
END
    cat > "$folder/kubelet.yaml" << END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
protectKernelDefaults: true
address: 127.0.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
enforceNodeAllocatable: []
evictionHard: {memory.available: "0%", nodefs.available: "0%", imagefs.available: "0%"}
imageGCHighThresholdPercent: 100
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
END
}

serve_api() {
    echo $BASHPID > "$folder/api.pid"
    exec kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 \
        --advertise-address $address --endpoint-reconciler-type none \
        --service-cluster-ip-range 10.96.0.0/24 --kubelet-preferred-address-types Hostname \
        --tls-cert-file "$folder/api.crt" --tls-private-key-file "$folder/api.key" \
        --token-auth-file "$folder/tokens.csv" --authorization-mode RBAC \
        --service-account-issuer https://$address --service-account-key-file "$folder/api.key" \
        --service-account-signing-key-file "$folder/api.key" \
        --disable-admission-plugins TaintNodesByCondition
}

run() {
    export KUBECONFIG=$folder/kubeconfig-inside
    etcd --data-dir /var/lib/etcd &> "$folder/etcd.log" &
    containerd --config "$folder/containerd.toml" &> "$folder/containerd.log" &
    docker-registry serve "$folder/registry.yaml" &> "$folder/registry.log" &
    while sleep 0.2; do (serve_api) || true; done &> "$folder/api.log" &
    until kubectl get --raw /readyz &> /dev/null; do sleep 0.5; done
    local common=(--kubeconfig "$KUBECONFIG" --leader-elect=false --secure-port 0)
    kube-scheduler "${common[@]}" &> "$folder/scheduler.log" &
    # A quota that was counted from a stale cache would otherwise stay wrong for five minutes.
    kube-controller-manager "${common[@]}" --root-ca-file "$folder/api.crt" \
        --resource-quota-sync-period 5s \
        --controllers serviceaccount,resourcequota,job,root-ca-cert-publisher,taint-eviction-controller \
        &> "$folder/controllers.log" &
    kubelet --config "$folder/kubelet.yaml" --kubeconfig "$KUBECONFIG" --node-ip $address \
        &> "$folder/kubelet.log"
}

if [[ ${3:-} != joined ]]; then
    join_own_cgroup
    # Nothing of the caller's environment, such as a proxy, may tell the cluster of a way out.
    exec env --ignore-environment PATH="$PATH" unshare --cgroup "$0" "$folder" "$name" joined
fi
hide_other_cgroups
make_network
protect_sysctls
protect_files
configure
touch "$folder/isolated"
run
