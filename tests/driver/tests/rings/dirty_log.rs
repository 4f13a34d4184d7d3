//! The dirty log, against a set of pages.

use std::collections::BTreeSet;

use proptest::prelude::*;
use ringlet_virtqueue::DirtyLog;

const PAGE: u64 = 4096;
const END: u64 = 256 * PAGE;

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn it_gives_back_each_marked_page_once(
        marks in prop::collection::vec((0..END + 9 * PAGE, 0..70 * PAGE), 0..6),
        bitmap: [u64; 2],
        middle in 0..END / PAGE,
    ) {
        let file = tempfile::tempfile().unwrap();
        file.set_len(DirtyLog::size_for(END)).unwrap();
        let log = DirtyLog::map(file, 0, DirtyLog::size_for(END)).unwrap();
        let mut expected = BTreeSet::new();
        for (start, len) in marks {
            log.mark(start..start + len);
            expected.extend((start..start + len).step_by(PAGE as usize).chain((len > 0).then(|| start + len - 1)).map(|address| address / PAGE));
        }
        log.merge(3 * PAGE, PAGE, &bitmap);
        expected.extend((0..128).filter(|bit| bitmap[bit / 64] >> (bit % 64) & 1 == 1).map(|bit| bit as u64 + 3));
        expected.retain(|&page| page < END / PAGE);

        let runs = [log.take(0..middle * PAGE), log.take(middle * PAGE..2 * END)].concat();
        let pages: Vec<_> = runs.into_iter().flat_map(|run| run.start / PAGE..run.end / PAGE).collect();
        prop_assert_eq!(pages, Vec::from_iter(expected));
        prop_assert!(log.take(0..END).is_empty());
    }
}
