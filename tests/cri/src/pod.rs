//! A pod, with what the kubelet prepares and asks for.

use std::collections::BTreeMap;
use std::fs;
use std::sync::atomic::{AtomicU32, Ordering};

use crate::messages::*;
use crate::node::IMAGE;
use crate::volumes::{self, Volumes};
use crate::{Container, Handler, Stream, grpc};

const CPU_PERIOD: i64 = 100_000;
const MASKED_PATHS: &str = "/proc/asound /proc/acpi /proc/interrupts /proc/kcore /proc/keys \
    /proc/latency_stats /proc/timer_list /proc/timer_stats /proc/sched_debug /proc/scsi \
    /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY_PATHS: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

/// A container's `resources.limits`. Each container requests a tenth of a CPU.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The memory limit.
    pub memory_mib: i64,
    /// The CPU limit, if there is one.
    pub cpus: Option<i64>,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory_mib: 64, cpus: None }
    }
}

impl Limits {
    /// The sum for that many containers.
    fn of_pod(self, containers: i64) -> LinuxContainerResources {
        LinuxContainerResources {
            cpu_period: CPU_PERIOD,
            cpu_quota: containers * self.cpus.unwrap_or(0) * CPU_PERIOD,
            cpu_shares: containers * 1024 / 10,
            memory_limit_in_bytes: containers * (self.memory_mib << 20),
            unified: map(&[("memory.oom.group", "1")]),
            ..Default::default()
        }
    }

    pub(crate) fn of_container(self) -> LinuxContainerResources {
        LinuxContainerResources {
            oom_score_adj: 990,
            hugepage_limits: vec![HugepageLimit { page_size: "2MB".into(), limit: 0 }],
            memory_swap_limit_in_bytes: self.memory_mib << 20,
            unified: map(&[("memory.oom.group", "1"), ("memory.swap.max", "0")]),
            ..self.of_pod(1)
        }
    }
}

/// A pod on this host's [`Node`](crate::Node).
pub struct Pod {
    /// The request, which may be changed until the pod [runs](Self::run).
    pub config: PodSandboxConfig,
    /// Makes the pod's volumes.
    pub volumes: Volumes,
    handler: Handler,
    limits: Limits,
    /// What the kubelet mounts in each container.
    common_mounts: Vec<Mount>,
    id: Id,
}

impl Pod {
    /// Prepares a pod with room for that many `containers` at a time, each with the default limits.
    pub fn new(handler: Handler, name: &str, containers: i64) -> Self {
        Self::with_limits(handler, name, containers, Limits::default())
    }

    /// Like [`new`](Self::new), with other limits for each container.
    pub fn with_limits(handler: Handler, name: &str, containers: i64, limits: Limits) -> Self {
        static PODS: AtomicU32 = AtomicU32::new(0);
        let uid = format!("6f1c2a90-4b7e-4d35-9a08-{:012x}", PODS.fetch_add(1, Ordering::Relaxed));
        let mut linux = LinuxPodSandboxConfig {
            cgroup_parent: format!("/kubepods/burstable/pod{uid}"),
            resources: limits.of_pod(containers),
            ..Default::default()
        };
        linux.overhead.memory_limit_in_bytes = handler.overhead_mib() << 20;
        linux.security_context.namespace_options.set_pid(NamespaceMode::Container);
        make_cgroup(&linux);

        let volumes = Volumes::new(&uid);
        let token = volumes.projected("kube-api-access", "token", "secret\n");
        let common_mounts = vec![
            volumes::read_only(&token, "/var/run/secrets/kubernetes.io/serviceaccount"),
            volumes::writable(&volumes.file("etc-hosts", "127.0.0.1 localhost\n"), "/etc/hosts"),
        ];
        let config = PodSandboxConfig {
            hostname: name.into(),
            log_directory: format!("/var/log/pods/default_{name}_{uid}"),
            dns_config: DnsConfig {
                servers: words("10.96.0.10"),
                searches: words("default.svc.cluster.local svc.cluster.local cluster.local"),
                options: words("ndots:5"),
            },
            labels: map(&[
                ("io.kubernetes.pod.name", name),
                ("io.kubernetes.pod.namespace", "default"),
                ("io.kubernetes.pod.uid", &uid),
            ]),
            annotations: map(&[("kubernetes.io/config.source", "api")]),
            metadata: PodSandboxMetadata { name: name.into(), uid, namespace: "default".into() },
            linux,
        };
        Self { config, volumes, handler, limits, common_mounts, id: Id::default() }
    }

    /// Starts the pod's network and its pause container.
    #[track_caller]
    pub fn run(&mut self) {
        let runtime_handler = self.handler.name().into();
        let request = RunPodSandboxRequest { config: self.config.clone(), runtime_handler };
        self.id = grpc::call("RunPodSandbox", &request);
    }

    /// The request for a container that gives the words of `line` to the image's script. A name that
    /// was used before makes this a restart.
    pub fn container(&self, name: &str, line: &str) -> ContainerConfig {
        let logs = format!("{}/{name}", self.config.log_directory);
        fs::create_dir_all(&logs).unwrap();
        let attempt = fs::read_dir(logs).unwrap().count() as u32;
        let last_words = self.volumes.file(&format!("containers/{name}/{attempt}"), "");
        let mut mounts = self.common_mounts.clone();
        mounts.push(volumes::writable(&last_words, "/dev/termination-log"));
        let mut labels = self.config.labels.clone();
        labels.insert("io.kubernetes.container.name".into(), name.into());

        let of_pod = &self.config.linux.security_context;
        let security_context = LinuxContainerSecurityContext {
            namespace_options: of_pod.namespace_options.clone(),
            supplemental_groups: of_pod.supplemental_groups.clone(),
            masked_paths: words(MASKED_PATHS),
            readonly_paths: words(READ_ONLY_PATHS),
            ..Default::default()
        };
        ContainerConfig {
            metadata: ContainerMetadata { name: name.into(), attempt },
            image: ImageSpec { image: IMAGE.into() },
            command: script_command(line),
            envs: vec![KeyValue {
                key: "KUBERNETES_SERVICE_HOST".into(),
                value: "10.96.0.1".into(),
            }],
            mounts,
            labels,
            log_path: format!("{name}/{attempt}.log"),
            linux: LinuxContainerConfig { resources: self.limits.of_container(), security_context },
            ..Default::default()
        }
    }

    /// Creates a container, without starting it.
    #[track_caller]
    pub fn create(&self, config: ContainerConfig) -> Container {
        let log = format!("{}/{}", self.config.log_directory, config.log_path);
        let request = CreateContainerRequest {
            pod_sandbox_id: self.id.id.clone(),
            config,
            sandbox_config: self.config.clone(),
        };
        Container { id: grpc::call("CreateContainer", &request), log }
    }

    /// Creates a container and starts it.
    #[track_caller]
    pub fn start(&self, config: ContainerConfig) -> Container {
        let container = self.create(config);
        container.try_start().unwrap();
        container
    }

    /// The pod's state and address.
    #[track_caller]
    pub fn status(&self) -> PodSandboxStatus {
        grpc::call::<PodSandboxStatusResponse>("PodSandboxStatus", &self.id).status
    }

    /// Connects to a port as `kubectl port-forward` does. containerd enters the pod's network
    /// namespace on the host, and connects to 127.0.0.1 there.
    #[track_caller]
    pub fn forward_port(&self, port: u16) -> Stream {
        let request =
            PortForwardRequest { pod_sandbox_id: self.id.id.clone(), port: vec![port.into()] };
        Stream::to_port(&grpc::call("PortForward", &request))
    }

    /// Stops the pod, and removes it with its containers and its volumes.
    #[track_caller]
    pub fn remove(self) {
        grpc::call::<()>("StopPodSandbox", &self.id);
        grpc::call::<()>("RemovePodSandbox", &self.id);
        self.volumes.remove();
    }
}

fn make_cgroup(pod: &LinuxPodSandboxConfig) {
    let cgroup = format!("/sys/fs/cgroup{}", pod.cgroup_parent);
    fs::create_dir(&cgroup).unwrap();
    let memory = pod.resources.memory_limit_in_bytes + pod.overhead.memory_limit_in_bytes;
    fs::write(format!("{cgroup}/memory.max"), memory.to_string()).unwrap();
    if pod.resources.cpu_quota > 0 {
        let limit = format!("{} {CPU_PERIOD}", pod.resources.cpu_quota);
        fs::write(format!("{cgroup}/cpu.max"), limit).unwrap();
    }
}

pub(crate) fn script_command(line: &str) -> Vec<String> {
    words(&format!("sh -e /test.sh {line}"))
}

fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

fn map(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}
