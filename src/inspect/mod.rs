//! A message in, a verdict out. No I/O.

pub mod workload;
