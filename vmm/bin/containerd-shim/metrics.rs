//! A container's statistics, as containerd's message for cgroup v2.

use containerd_shim::protos::cgroups_v2::metrics::{
    CPUStat, MemoryEvents, MemoryStat, Metrics, PidsStat,
};
use containerd_shim::protos::protobuf::reflect::{ReflectValueBox, RuntimeFieldType, RuntimeType};
use containerd_shim::protos::protobuf::{MessageField, MessageFull};
use ringlet::containers::Stats;

/// A message whose fields have the names of the keys in a cgroup `file`.
fn from_file<M: MessageFull>(stats: &Stats, file: &str) -> M {
    let mut message = M::new();
    for (key, value) in stats.fields(file) {
        if let Some(field) = M::descriptor().field_by_name(key)
            && let RuntimeFieldType::Singular(RuntimeType::U64) = field.runtime_field_type()
        {
            field.set_singular_field(&mut message, ReflectValueBox::U64(value));
        }
    }
    message
}

pub fn of(stats: &Stats) -> Metrics {
    let memory = MemoryStat {
        usage: stats.number("memory.current"),
        usage_limit: stats.number("memory.max"),
        max_usage: stats.number("memory.peak"),
        ..from_file(stats, "memory.stat")
    };
    let pids = PidsStat {
        current: stats.number("pids.current"),
        limit: stats.number("pids.max"),
        ..Default::default()
    };
    Metrics {
        pids: MessageField::some(pids),
        cpu: MessageField::some(from_file::<CPUStat>(stats, "cpu.stat")),
        memory: MessageField::some(memory),
        memory_events: MessageField::some(from_file::<MemoryEvents>(stats, "memory.events")),
        ..Default::default()
    }
}
