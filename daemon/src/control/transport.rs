//! A socket for zlink that bounds each request and takes no descriptors from a client.

use std::io;
use std::os::fd::AsFd;

use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use zlink::connection::PassedCredentials;
use zlink::connection::socket::{ReadHalf, ReadResult, Socket, WriteHalf};

pub const MAX_REQUEST_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub struct Transport(pub UnixStream);

#[derive(Debug)]
pub struct Reader {
    stream: OwnedReadHalf,
    /// The length of the request that has not ended yet.
    unfinished: usize,
}

#[derive(Debug)]
pub struct Writer(OwnedWriteHalf);

impl Writer {
    /// zlink serialises a message again for every 256 bytes of it, which takes seconds for a long
    /// reply, so replies go round it.
    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(message)?;
        bytes.push(0);
        self.0.write_all(&bytes).await
    }
}

impl Socket for Transport {
    type ReadHalf = Reader;
    type WriteHalf = Writer;

    fn split(self) -> (Reader, Writer) {
        let (stream, writer) = self.0.into_split();
        (Reader { stream, unfinished: 0 }, Writer(writer))
    }
}

impl ReadHalf for Reader {
    async fn read(&mut self, buffer: &mut [u8]) -> zlink::Result<ReadResult> {
        let length = self.stream.read(buffer).await?;
        self.unfinished = match buffer[..length].iter().rposition(|&byte| byte == 0) {
            Some(end) => length - end - 1,
            None => self.unfinished + length,
        };
        if self.unfinished > MAX_REQUEST_BYTES {
            return Err(zlink::Error::BufferOverflow);
        }
        Ok(ReadResult::new(length))
    }
}

impl WriteHalf for Writer {
    async fn write(
        &mut self,
        buffer: &[u8],
        _: &[impl AsFd],
        _: Option<&PassedCredentials>,
    ) -> zlink::Result<()> {
        Ok(self.0.write_all(buffer).await?)
    }
}
