//! Accepts clients and speaks Varlink with them. Each has a task, so a slow one delays no other.

use std::sync::Arc;
use std::time::Duration;

use hugepaged_api::{AnyMethod, BadCall, Error, INTERFACES, Method, RawCall, ServiceMethod};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;
use zlink::connection::ReadConnection;
use zlink::varlink_service::Error as VarlinkError;
use zlink::{Connection, Reply};

use super::call::{Call, Caller, Responder, Response};
use super::transport::{MAX_REQUEST_BYTES, Reader, Transport, Writer};
use crate::mailbox::Mailbox;
use crate::unix_socket::Listener;

/// Root has this many, and all other users share as many again, so they cannot lock root out.
const MAX_CLIENTS: usize = 64;
/// How long a client may take to send a request, or to accept a reply.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Never returns.
pub async fn serve(listener: &Listener, mailbox: Mailbox<Call>) {
    let [for_root, for_others] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CLIENTS)));
    loop {
        let stream = listener.accept().await;
        let Ok(peer) = stream.peer_cred() else { continue };
        let caller = Caller { uid: peer.uid() };
        let slots = if caller.is_privileged() { &for_root } else { &for_others };
        let permit = Arc::clone(slots).try_acquire_owned();
        let mut client = Client::new(stream, caller, mailbox.clone());
        tokio::spawn(async move {
            let Ok(_permit) = permit else {
                client
                    .fail(format!("there are more clients than the limit of {MAX_CLIENTS}"))
                    .await;
                return;
            };
            while client.serve_one().await.is_some() {}
        });
    }
}

/// One connection. The methods return `None` when the connection is to end.
struct Client {
    calls: ReadConnection<Reader>,
    replies: Writer,
    caller: Caller,
    mailbox: Mailbox<Call>,
    /// The current call wants no reply.
    oneway: bool,
}

impl Client {
    fn new(stream: UnixStream, caller: Caller, mailbox: Mailbox<Call>) -> Self {
        let (calls, replies) = Connection::new(Transport(stream)).split();
        Self { calls, replies: replies.into_write_half(), caller, mailbox, oneway: false }
    }

    async fn serve_one(&mut self) -> Option<()> {
        self.oneway = false;
        let call = match timeout(TIMEOUT, self.calls.receive_call::<RawCall>()).await.ok()? {
            Ok((call, _)) => call,
            Err(zlink::Error::BufferOverflow) => {
                return self
                    .fail(format!(
                        "the request is longer than the limit of {MAX_REQUEST_BYTES} bytes"
                    ))
                    .await;
            }
            Err(zlink::Error::Json(error)) => {
                return self.fail(format!("the request is not a Varlink call: {error}")).await;
            }
            Err(_) => return None,
        };
        self.oneway = call.oneway();
        // A stream that nobody is sent would never find that its client has left.
        let more = call.more() && !call.oneway();
        let refusal = match call.method().parse() {
            // No method hands the connection over to another protocol.
            Ok(_) if call.upgrade() => {
                VarlinkError::InvalidParameter { parameter: "upgrade".into() }
            }
            Ok(AnyMethod::Control(method)) if method.is_stream() && !more => {
                VarlinkError::ExpectedMore
            }
            Ok(AnyMethod::Control(method)) => return self.forward(method, more).await,
            Ok(AnyMethod::Service(method)) => return self.describe(method).await,
            Err(BadCall::InterfaceNotFound(name)) => {
                VarlinkError::InterfaceNotFound { interface: name.into() }
            }
            Err(BadCall::MethodNotFound(name)) => {
                VarlinkError::MethodNotFound { method: name.into() }
            }
            Err(BadCall::InvalidParameter(name)) => {
                VarlinkError::InvalidParameter { parameter: name.into() }
            }
        };
        self.send(refusal).await
    }

    async fn describe(&mut self, method: ServiceMethod) -> Option<()> {
        match method {
            ServiceMethod::GetInfo {} => {
                let info = json!({
                    "vendor": "hugepaged",
                    "product": "hugepaged",
                    "version": env!("CARGO_PKG_VERSION"),
                    "url": "",
                    "interfaces": INTERFACES.map(|(name, _)| name),
                });
                self.reply(info).await
            }
            ServiceMethod::GetInterfaceDescription { interface } => {
                match INTERFACES.iter().find(|&&(name, _)| name == interface) {
                    Some((_, description)) => {
                        self.reply(json!({ "description": description })).await
                    }
                    None => {
                        self.send(VarlinkError::InterfaceNotFound { interface: interface.into() })
                            .await
                    }
                }
            }
        }
    }

    async fn forward(&mut self, method: Method, wants_progress: bool) -> Option<()> {
        let (responder, mut responses) = mpsc::unbounded_channel();
        let call =
            Call { caller: self.caller, method, responder: Responder { responses: responder } };
        if !self.mailbox.send(call) {
            return None;
        }
        loop {
            match responses.recv().await? {
                Response::Progress(parameters) if wants_progress => {
                    self.send(Reply::new(Some(parameters)).set_continues(Some(true))).await?
                }
                Response::Progress(_) => {}
                Response::Receipt(receipt) => drop(receipt),
                Response::Last(Ok(parameters)) => return self.reply(parameters).await,
                Response::Last(Err(error)) => return self.send(error).await,
            }
        }
    }

    async fn reply(&mut self, parameters: Value) -> Option<()> {
        self.send(Reply::new(Some(parameters))).await
    }

    /// Takes a reply or an error.
    async fn send(&mut self, message: impl Serialize) -> Option<()> {
        if self.oneway {
            return Some(());
        }
        timeout(TIMEOUT, self.replies.send(&message)).await.ok()?.ok()
    }

    async fn fail(&mut self, message: String) -> Option<()> {
        self.send(Error::Failed { message }).await;
        None
    }
}
