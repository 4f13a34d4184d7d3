//! The parts of snapshot formats 1 and 2 that format 3 has replaced.

pub mod config;
