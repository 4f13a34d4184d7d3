//! The CRI's messages, with the names and numbers of `runtime.v1` in Kubernetes' `api.proto`, which
//! documents them. Only the fields in use are here. The crates that have them all need `protoc`.
//!
//! A `required` message is one that is always sent, and that reads as its default if it is absent.
#![allow(missing_docs)]

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

#[derive(Clone, Copy, Debug, Enumeration, PartialEq)]
pub enum NamespaceMode {
    Pod = 0,
    Container = 1,
    Node = 2,
    Target = 3,
}

#[derive(Clone, Copy, Debug, Enumeration, PartialEq)]
pub enum PodSandboxState {
    Ready = 0,
    NotReady = 1,
}

#[derive(Clone, Copy, Debug, Enumeration, PartialEq)]
pub enum ContainerState {
    Created = 0,
    Running = 1,
    Exited = 2,
    Unknown = 3,
}

/// Any message whose first field is the id of a pod or a container.
#[derive(Clone, Message)]
pub struct Id {
    #[prost(string, tag = "1")]
    pub id: String,
}

#[derive(Clone, Message)]
pub struct Int64Value {
    #[prost(int64, tag = "1")]
    pub value: i64,
}

#[derive(Clone, Message)]
pub struct UInt64Value {
    #[prost(uint64, tag = "1")]
    pub value: u64,
}

// Pods.

#[derive(Clone, Message)]
pub struct RunPodSandboxRequest {
    #[prost(message, required, tag = "1")]
    pub config: PodSandboxConfig,
    #[prost(string, tag = "2")]
    pub runtime_handler: String,
}

#[derive(Clone, Message)]
pub struct PodSandboxConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: PodSandboxMetadata,
    #[prost(string, tag = "2")]
    pub hostname: String,
    #[prost(string, tag = "3")]
    pub log_directory: String,
    #[prost(message, required, tag = "4")]
    pub dns_config: DnsConfig,
    #[prost(btree_map = "string, string", tag = "6")]
    pub labels: BTreeMap<String, String>,
    #[prost(btree_map = "string, string", tag = "7")]
    pub annotations: BTreeMap<String, String>,
    #[prost(message, required, tag = "8")]
    pub linux: LinuxPodSandboxConfig,
}

#[derive(Clone, Message)]
pub struct PodSandboxMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub uid: String,
    #[prost(string, tag = "3")]
    pub namespace: String,
}

#[derive(Clone, Message)]
pub struct DnsConfig {
    #[prost(string, repeated, tag = "1")]
    pub servers: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub searches: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub options: Vec<String>,
}

#[derive(Clone, Message)]
pub struct LinuxPodSandboxConfig {
    #[prost(string, tag = "1")]
    pub cgroup_parent: String,
    #[prost(message, required, tag = "2")]
    pub security_context: LinuxSandboxSecurityContext,
    #[prost(btree_map = "string, string", tag = "3")]
    pub sysctls: BTreeMap<String, String>,
    #[prost(message, required, tag = "4")]
    pub overhead: LinuxContainerResources,
    #[prost(message, required, tag = "5")]
    pub resources: LinuxContainerResources,
}

#[derive(Clone, Message)]
pub struct LinuxSandboxSecurityContext {
    #[prost(message, required, tag = "1")]
    pub namespace_options: NamespaceOption,
    #[prost(int64, repeated, tag = "5")]
    pub supplemental_groups: Vec<i64>,
    #[prost(bool, tag = "6")]
    pub privileged: bool,
    #[prost(message, required, tag = "9")]
    pub seccomp: SecurityProfile,
}

#[derive(Clone, Message)]
pub struct NamespaceOption {
    #[prost(enumeration = "NamespaceMode", tag = "1")]
    pub network: i32,
    #[prost(enumeration = "NamespaceMode", tag = "2")]
    pub pid: i32,
    #[prost(enumeration = "NamespaceMode", tag = "3")]
    pub ipc: i32,
    #[prost(string, tag = "4")]
    pub target_id: String,
}

/// The default value asks for the profile `RuntimeDefault`.
#[derive(Clone, Message)]
pub struct SecurityProfile {
    #[prost(int32, tag = "1")]
    pub profile_type: i32,
}

#[derive(Clone, Message)]
pub struct PodSandboxStatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: PodSandboxStatus,
}

#[derive(Clone, Message)]
pub struct PodSandboxStatus {
    #[prost(enumeration = "PodSandboxState", tag = "3")]
    pub state: i32,
    #[prost(message, required, tag = "5")]
    pub network: PodSandboxNetworkStatus,
}

#[derive(Clone, Message)]
pub struct PodSandboxNetworkStatus {
    #[prost(string, tag = "1")]
    pub ip: String,
}

// Containers.

#[derive(Clone, Message)]
pub struct CreateContainerRequest {
    #[prost(string, tag = "1")]
    pub pod_sandbox_id: String,
    #[prost(message, required, tag = "2")]
    pub config: ContainerConfig,
    #[prost(message, required, tag = "3")]
    pub sandbox_config: PodSandboxConfig,
}

#[derive(Clone, Message)]
pub struct ContainerConfig {
    #[prost(message, required, tag = "1")]
    pub metadata: ContainerMetadata,
    #[prost(message, required, tag = "2")]
    pub image: ImageSpec,
    #[prost(string, repeated, tag = "3")]
    pub command: Vec<String>,
    #[prost(message, repeated, tag = "6")]
    pub envs: Vec<KeyValue>,
    #[prost(message, repeated, tag = "7")]
    pub mounts: Vec<Mount>,
    #[prost(message, repeated, tag = "8")]
    pub devices: Vec<Device>,
    #[prost(btree_map = "string, string", tag = "9")]
    pub labels: BTreeMap<String, String>,
    #[prost(string, tag = "11")]
    pub log_path: String,
    #[prost(bool, tag = "12")]
    pub stdin: bool,
    #[prost(bool, tag = "13")]
    pub stdin_once: bool,
    #[prost(bool, tag = "14")]
    pub tty: bool,
    #[prost(message, required, tag = "15")]
    pub linux: LinuxContainerConfig,
}

#[derive(Clone, Message)]
pub struct ContainerMetadata {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(uint32, tag = "2")]
    pub attempt: u32,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(string, tag = "2")]
    pub value: String,
}

#[derive(Clone, Message)]
pub struct Mount {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(bool, tag = "3")]
    pub readonly: bool,
}

#[derive(Clone, Message)]
pub struct Device {
    #[prost(string, tag = "1")]
    pub container_path: String,
    #[prost(string, tag = "2")]
    pub host_path: String,
    #[prost(string, tag = "3")]
    pub permissions: String,
}

#[derive(Clone, Message)]
pub struct LinuxContainerConfig {
    #[prost(message, required, tag = "1")]
    pub resources: LinuxContainerResources,
    #[prost(message, required, tag = "2")]
    pub security_context: LinuxContainerSecurityContext,
}

#[derive(Clone, Message)]
pub struct LinuxContainerResources {
    #[prost(int64, tag = "1")]
    pub cpu_period: i64,
    #[prost(int64, tag = "2")]
    pub cpu_quota: i64,
    #[prost(int64, tag = "3")]
    pub cpu_shares: i64,
    #[prost(int64, tag = "4")]
    pub memory_limit_in_bytes: i64,
    #[prost(int64, tag = "5")]
    pub oom_score_adj: i64,
    #[prost(message, repeated, tag = "8")]
    pub hugepage_limits: Vec<HugepageLimit>,
    #[prost(btree_map = "string, string", tag = "9")]
    pub unified: BTreeMap<String, String>,
    #[prost(int64, tag = "10")]
    pub memory_swap_limit_in_bytes: i64,
}

#[derive(Clone, Message)]
pub struct HugepageLimit {
    #[prost(string, tag = "1")]
    pub page_size: String,
    #[prost(uint64, tag = "2")]
    pub limit: u64,
}

#[derive(Clone, Message)]
pub struct LinuxContainerSecurityContext {
    #[prost(message, required, tag = "1")]
    pub capabilities: Capability,
    #[prost(bool, tag = "2")]
    pub privileged: bool,
    #[prost(message, required, tag = "3")]
    pub namespace_options: NamespaceOption,
    #[prost(message, required, tag = "5")]
    pub run_as_user: Int64Value,
    #[prost(bool, tag = "7")]
    pub readonly_rootfs: bool,
    #[prost(int64, repeated, tag = "8")]
    pub supplemental_groups: Vec<i64>,
    #[prost(bool, tag = "11")]
    pub no_new_privs: bool,
    #[prost(message, optional, tag = "12")]
    pub run_as_group: Option<Int64Value>,
    #[prost(string, repeated, tag = "13")]
    pub masked_paths: Vec<String>,
    #[prost(string, repeated, tag = "14")]
    pub readonly_paths: Vec<String>,
    #[prost(message, required, tag = "15")]
    pub seccomp: SecurityProfile,
}

#[derive(Clone, Message)]
pub struct Capability {
    #[prost(string, repeated, tag = "1")]
    pub add_capabilities: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    pub drop_capabilities: Vec<String>,
}

#[derive(Clone, Message)]
pub struct StopContainerRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(int64, tag = "2")]
    pub timeout: i64,
}

#[derive(Clone, Message)]
pub struct UpdateContainerResourcesRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(message, required, tag = "2")]
    pub linux: LinuxContainerResources,
}

#[derive(Clone, Message)]
pub struct ContainerStatusResponse {
    #[prost(message, required, tag = "1")]
    pub status: ContainerStatus,
}

#[derive(Clone, Message)]
pub struct ContainerStatus {
    #[prost(enumeration = "ContainerState", tag = "3")]
    pub state: i32,
    #[prost(int32, tag = "7")]
    pub exit_code: i32,
    #[prost(string, tag = "10")]
    pub reason: String,
    #[prost(string, tag = "11")]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct ContainerStatsResponse {
    #[prost(message, required, tag = "1")]
    pub stats: ContainerStats,
}

#[derive(Clone, Message)]
pub struct ContainerStats {
    #[prost(message, required, tag = "2")]
    pub cpu: CpuUsage,
    #[prost(message, required, tag = "3")]
    pub memory: MemoryUsage,
}

#[derive(Clone, Message)]
pub struct CpuUsage {
    #[prost(message, required, tag = "2")]
    pub usage_core_nano_seconds: UInt64Value,
}

#[derive(Clone, Message)]
pub struct MemoryUsage {
    #[prost(message, required, tag = "2")]
    pub working_set_bytes: UInt64Value,
}

// Commands and streams.

#[derive(Clone, Message)]
pub struct ExecSyncRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(string, repeated, tag = "2")]
    pub cmd: Vec<String>,
    #[prost(int64, tag = "3")]
    pub timeout: i64,
}

#[derive(Clone, Message)]
pub struct ExecSyncResponse {
    #[prost(bytes = "vec", tag = "1")]
    pub stdout: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub stderr: Vec<u8>,
    #[prost(int32, tag = "3")]
    pub exit_code: i32,
}

#[derive(Clone, Message)]
pub struct ExecRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(string, repeated, tag = "2")]
    pub cmd: Vec<String>,
    #[prost(bool, tag = "3")]
    pub tty: bool,
    #[prost(bool, tag = "4")]
    pub stdin: bool,
    #[prost(bool, tag = "5")]
    pub stdout: bool,
    #[prost(bool, tag = "6")]
    pub stderr: bool,
}

#[derive(Clone, Message)]
pub struct AttachRequest {
    #[prost(string, tag = "1")]
    pub container_id: String,
    #[prost(bool, tag = "2")]
    pub stdin: bool,
    #[prost(bool, tag = "3")]
    pub tty: bool,
    #[prost(bool, tag = "4")]
    pub stdout: bool,
    #[prost(bool, tag = "5")]
    pub stderr: bool,
}

#[derive(Clone, Message)]
pub struct PortForwardRequest {
    #[prost(string, tag = "1")]
    pub pod_sandbox_id: String,
    #[prost(int32, repeated, tag = "2")]
    pub port: Vec<i32>,
}

/// The reply to `Exec`, `Attach` and `PortForward`.
#[derive(Clone, Message)]
pub struct StreamResponse {
    #[prost(string, tag = "1")]
    pub url: String,
}

// Images.

#[derive(Clone, Message)]
pub struct ImageSpec {
    #[prost(string, tag = "1")]
    pub image: String,
}

#[derive(Clone, Message)]
pub struct ImageStatusRequest {
    #[prost(message, required, tag = "1")]
    pub image: ImageSpec,
}

#[derive(Clone, Message)]
pub struct ImageStatusResponse {
    #[prost(message, optional, tag = "1")]
    pub image: Option<Id>,
}
