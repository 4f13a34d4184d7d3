//! The counters in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use ringlet::Counters;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The device's id and the queue's number, if this source of counts is a queue.
pub fn queue_of(source: &str) -> Option<(&str, u16)> {
    let (device, queue) = source.split_once("/queue")?;
    Some((device, queue.parse().ok()?))
}

pub fn format(counters: &Counters) -> String {
    let quoted = |id: &str| id.replace('\\', r"\\").replace('"', r#"\""#);
    // All samples of one name must stand together.
    let mut families = BTreeMap::<_, String>::new();
    for (source, counts) in counters {
        let vcpu = source.strip_prefix("vcpu").and_then(|it| it.parse::<u8>().ok());
        // KVM mixes counts and levels.
        let (group, labels, only_grows) = match (queue_of(source), vcpu) {
            (Some((id, queue)), _) => {
                ("queue", format!(r#"{{device="{}",queue="{queue}"}}"#, quoted(id)), true)
            }
            (_, Some(index)) => ("vcpu", format!(r#"{{vcpu="{index}"}}"#), false),
            _ if source == "vm" => ("vm", String::new(), false),
            _ => ("device", format!(r#"{{device="{}"}}"#, quoted(source)), true),
        };
        let (suffix, kind) = if only_grows { ("_total", "counter") } else { ("", "untyped") };
        for (name, value) in counts {
            let name = format!("ringlet_{group}_{name}{suffix}");
            let family =
                families.entry(name.clone()).or_insert_with(|| format!("# TYPE {name} {kind}\n"));
            let _ = writeln!(family, "{name}{labels} {value}");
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
