//! The counters in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::kvm::Counters;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// How the counters of one source appear.
struct Group {
    name: &'static str,
    labels: String,
    /// KVM's statistics mix counters and gauges, so their type is left open.
    is_monotonic: bool,
}

impl Group {
    fn of(source: &str) -> Self {
        let escape = |id: &str| id.replace('\\', r"\\").replace('"', r#"\""#);
        if let Some((id, queue)) = source.split_once("/queue") {
            let labels = format!(r#"{{device="{}",queue="{queue}"}}"#, escape(id));
            Self { name: "queue", labels, is_monotonic: true }
        } else if let Some(Ok(index)) = source.strip_prefix("vcpu").map(str::parse::<u8>) {
            Self { name: "vcpu", labels: format!(r#"{{vcpu="{index}"}}"#), is_monotonic: false }
        } else if source == "vm" {
            Self { name: "vm", labels: String::new(), is_monotonic: false }
        } else {
            let labels = format!(r#"{{device="{}"}}"#, escape(source));
            Self { name: "device", labels, is_monotonic: true }
        }
    }
}

pub fn format(counters: &Counters) -> String {
    // Prometheus wants all samples of one metric next to each other.
    let mut families = BTreeMap::<_, String>::new();
    for (source, counts) in counters {
        let group = Group::of(source);
        let (suffix, kind) =
            if group.is_monotonic { ("_total", "counter") } else { ("", "untyped") };
        for (name, value) in counts {
            let name = format!("ringlet_{}_{name}{suffix}", group.name);
            let family =
                families.entry(name.clone()).or_insert_with(|| format!("# TYPE {name} {kind}\n"));
            let _ = writeln!(family, "{name}{} {value}", group.labels);
        }
    }
    families.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn samples_are_grouped_and_ids_stay_text() {
        let source = |name: &str, count: &str, value| (name.into(), [(count.into(), value)].into());
        let counters = Counters::from([
            source(r#"a"\/queue0"#, "kicks", 1),
            source("b", "read_ops", 2),
            source("b/queue1", "kicks", 3),
            source("vcpu0", "exits", 4),
            source("vm", "pages_4k", 5),
        ]);
        let expected = r#"# TYPE ringlet_device_read_ops_total counter
ringlet_device_read_ops_total{device="b"} 2
# TYPE ringlet_queue_kicks_total counter
ringlet_queue_kicks_total{device="a\"\\",queue="0"} 1
ringlet_queue_kicks_total{device="b",queue="1"} 3
# TYPE ringlet_vcpu_exits untyped
ringlet_vcpu_exits{vcpu="0"} 4
# TYPE ringlet_vm_pages_4k untyped
ringlet_vm_pages_4k 5
"#;
        assert_eq!(format(&counters), expected);
    }
}
