//! Random reads through io_uring with no virtqueue, which is the most that a block daemon could do.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use io_uring::{IoUring, opcode, types};
use ringlet_test_driver::cpus;

use crate::comparison::{Contender, Sample, Session};
use crate::host::{Host, PAGE, Random};

#[derive(Clone)]
#[repr(C, align(4096))]
struct Page([u64; PAGE as usize / 8]);

struct Reader {
    ring: IoUring,
    file: File,
    pages: Vec<Page>,
    random: Random,
}

impl Reader {
    /// Reads into every page with one system call.
    fn read_batch(&mut self) {
        for (index, page) in (0..).zip(&mut self.pages) {
            let offset = self.random.offset();
            let read = opcode::Read::new(
                types::Fd(self.file.as_raw_fd()),
                page.0.as_mut_ptr().cast(),
                PAGE,
            );
            // SAFETY: the page is left alone until the read has completed, below.
            #[allow(unsafe_code)]
            unsafe {
                self.ring.submission().push(&read.offset(offset).build().user_data(offset | index))
            }
            .unwrap();
        }
        self.ring.submit_and_wait(self.pages.len()).unwrap();
        for completion in self.ring.completion() {
            let index = completion.user_data() % u64::from(PAGE);
            assert_eq!(self.pages[index as usize].0[0], completion.user_data() - index);
        }
    }

    fn run(&mut self, time: Duration) -> Sample {
        let start = Instant::now();
        let mut count = 0;
        while start.elapsed() < time {
            self.read_batch();
            count += self.pages.len() as u64;
        }
        Sample::new(count, start.elapsed(), start.elapsed())
    }
}

pub fn contender(depth: usize) -> Contender {
    let start = move |host: &Host| -> Session {
        cpus::pin(&host.server_cpus);
        let mut reader = Reader {
            ring: IoUring::new(depth as u32).unwrap(),
            file: File::open(host.directory.path().join("files/data")).unwrap(),
            pages: vec![Page([0; _]); depth],
            random: Random::default(),
        };
        Box::new(move |time| reader.run(time))
    };
    let name = "a bare io_uring loop".into();
    Contender { name, layout: None, is_ours: false, programs: Vec::new(), start: Box::new(start) }
}
