//! One side of a relay: a TLS connection driven directly, so that it holds no buffer while idle.

use std::cell::RefCell;
use std::io::{self, BufRead, IoSlice, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::Stream;

thread_local! {
    /// Large reads save system calls, and one buffer for each thread costs connections nothing.
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; 128 << 10]);
}

pub struct Leg {
    stream: Stream,
    tls: rustls::Connection,
    unsent: usize,
}

impl Leg {
    pub fn new((stream, tls): (Stream, impl Into<rustls::Connection>)) -> Self {
        let mut tls = tls.into();
        // The relay stops reading the other leg instead.
        tls.set_buffer_limit(None);
        Self { stream, tls, unsent: 0 }
    }

    /// Reads once, and hands over all the plaintext that this gives. The end of the stream is an error.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        mut take: impl FnMut(&[u8]),
    ) -> Poll<io::Result<()>> {
        if !self.tls.wants_read() {
            // The handshake read more than it needed, or the peer has said goodbye.
            return Poll::Ready(self.hand_over(&mut take));
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
            let mut ciphertext = buffer.filled();
            if ciphertext.is_empty() {
                return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
            }
            while !ciphertext.is_empty() {
                self.tls.read_tls(&mut ciphertext)?;
                self.tls.process_new_packets().map_err(io::Error::other)?;
                self.hand_over(&mut take)?;
            }
            Poll::Ready(Ok(()))
        })
    }

    fn hand_over(&mut self, take: &mut impl FnMut(&[u8])) -> io::Result<()> {
        let mut reader = self.tls.reader();
        loop {
            let length = match reader.fill_buf() {
                Ok([]) => return Err(io::ErrorKind::UnexpectedEof.into()),
                Ok(plaintext) => {
                    take(plaintext);
                    plaintext.len()
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) => return Err(error),
            };
            reader.consume(length);
        }
    }

    /// Takes all of `plaintext` whatever it returns, and is ready once everything so far has been sent.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, plaintext: &[u8]) -> Poll<io::Result<()>> {
        if !plaintext.is_empty() {
            self.tls.writer().write_all(plaintext)?;
            self.unsent += plaintext.len();
        }
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut Polled { stream: &mut self.stream, cx }) {
                Ok(0) => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Ok(written) => self.unsent = self.unsent.saturating_sub(written),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Poll::Pending,
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Roughly how many bytes wait for the peer to read.
    pub fn unsent(&self) -> usize {
        self.unsent
    }

    /// Sends some last words, then waits for the peer to hang up: closing with unread input would reset
    /// the connection, and the peer might never see them.
    pub async fn finish(&mut self, mut last_words: Vec<u8>) -> io::Result<()> {
        std::future::poll_fn(|cx| self.poll_send(cx, &std::mem::take(&mut last_words))).await?;
        self.tls.send_close_notify();
        std::future::poll_fn(|cx| self.poll_send(cx, &[])).await?;
        tokio::io::AsyncWriteExt::shutdown(&mut self.stream).await?;
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
    }
}

/// Lets rustls, which writes synchronously, write to a stream that is polled.
struct Polled<'a, 'c> {
    stream: &'a mut Stream,
    cx: &'a mut Context<'c>,
}

impl Write for Polled<'_, '_> {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        would_block(Pin::new(&mut *self.stream).poll_write(self.cx, data))
    }

    fn write_vectored(&mut self, data: &[IoSlice<'_>]) -> io::Result<usize> {
        match data {
            // send is cheaper than writev, which passes through the file layer.
            [only] => self.write(only),
            _ => would_block(Pin::new(&mut *self.stream).poll_write_vectored(self.cx, data)),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn would_block<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(io::ErrorKind::WouldBlock.into()),
    }
}
