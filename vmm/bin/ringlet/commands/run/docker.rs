//! What to use in place of the flags of `docker run` that `ringlet run` lacks.

use clap::error::{ContextKind, ContextValue, ErrorKind};

/// Each row has flags, separated by spaces, and the advice for them.
const ADVICE: &[(&str, &str)] = &[
    (
        "--network --link --expose -P --publish-all",
        "use --net or --allow, and --publish for each port",
    ),
    (
        "--add-host --dns --dns-option --dns-opt --dns-search",
        "share a file at /etc/hosts or /etc/resolv.conf, as in -v ./hosts:/etc/hosts:ro",
    ),
    (
        "--ip --ip6 --link-local-ip --mac-address --network-alias --net-alias",
        "--net gives the guest a fixed address; for a network of your own, use `ringlet vm --net`",
    ),
    (
        "--mount --volumes-from --volume-driver --use-api-socket",
        "use -v HOST:GUEST[:ro], or --tmpfs",
    ),
    (
        "--shm-size",
        "/dev/shm may take 90% of --memory; to limit it, use --tmpfs /dev/shm:size=SIZE",
    ),
    (
        "--read-only",
        "the image never changes, since writes to the root go to a disk of the VM's own",
    ),
    ("--storage-opt", "use --disk-size"),
    (
        "--privileged --cap-add --cap-drop --security-opt --isolation --runtime",
        "root has every privilege in the guest, and none on the host; for fewer, use --user",
    ),
    (
        "--pid --ipc --uts --userns --cgroupns",
        "the guest has its own kernel, and shares no namespace with the host",
    ),
    ("--cidfile --detach-keys", "use --name and --detach, and then `ringlet exec`"),
    ("--init", "Ringlet's init always runs, and reaps orphans"),
    ("--sig-proxy", "signals always go to the command"),
    ("-a --attach", "all three streams are always attached; redirect those that you don't want"),
    (
        "-c --cpu-shares --cpu-period --cpu-quota --cpu-rt-period --cpu-rt-runtime --cpu-count \
         --cpu-percent --cpuset-cpus --cpuset-mems",
        "use --cpus, or start Ringlet with `taskset` or `systemd-run --scope`",
    ),
    (
        "--memory-reservation --memory-swap --memory-swappiness --kernel-memory --oom-kill-disable \
         --oom-score-adj",
        "use --memory, which bounds the whole guest; it has no swap",
    ),
    (
        "--cgroup-parent --blkio-weight --blkio-weight-device --device-read-bps --device-read-iops \
         --device-write-bps --device-write-iops --io-maxbandwidth --io-maxiops",
        "a VM is one process, so start Ringlet in a cgroup, as with `systemd-run --scope`",
    ),
    (
        "--pids-limit --ulimit --sysctl --domainname",
        "the command is root of its own kernel, and can set that itself; see also --cmdline",
    ),
    (
        "--device --device-cgroup-rule --gpus",
        "pass a PCI device through with `ringlet vm --device`",
    ),
    ("--group-add", "--user gets the groups that the root's /etc/group gives it"),
    ("--platform", "Ringlet runs the image for this host's platform"),
    ("--pull", "an image is pulled if it is missing; `ringlet image pull` updates it"),
    ("--disable-content-trust", "name the image by its digest, as in --image NAME@sha256:..."),
    ("-q --quiet", "use --log-level warn"),
    ("--log-driver --log-opt", "redirect Ringlet's output, or use --name and `ringlet logs`"),
    (
        "--stop-signal --stop-timeout",
        "`ringlet stop --timeout` sends the image's signal, or SIGTERM",
    ),
    (
        "--restart -l --label --label-file --annotation \
         --health-cmd --health-interval --health-retries --health-start-interval \
         --health-start-period --health-timeout --no-healthcheck",
        "no daemon watches a machine; run `ringlet start --attach` as a service, or use \
         `docker run --runtime` with ringlet-oci",
    ),
];

/// Replaces clap's tips for an unknown flag, if Docker has that flag.
pub fn add_advice(error: &mut clap::Error) {
    let Some(ContextValue::String(word)) = error.get(ContextKind::InvalidArg) else { return };
    let flag = word.split(['=', ' ']).next().unwrap_or_default();
    let advice = match error.kind() {
        ErrorKind::UnknownArgument => {
            let has_flag = |flags: &str| flags.split_whitespace().any(|known| known == flag);
            ADVICE.iter().find(|(flags, _)| has_flag(flags)).map(|(_, advice)| *advice)
        }
        ErrorKind::TooManyValues if flag == "--net" => {
            Some("--net takes no value, and is off by default")
        }
        _ => None,
    };
    if let Some(advice) = advice {
        error.remove(ContextKind::SuggestedArg);
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![advice.into()]));
    }
}
