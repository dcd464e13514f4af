//! How one step of a copy can fail.

use std::io;

pub enum CopyError {
    Read(io::Error),
    Write(io::Error),
}

pub fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
