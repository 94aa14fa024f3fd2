//! An echo of requests on each. The port is that of NATS. Each prints a line once it is subscribed.

use futures_util::StreamExt;
use maypole::{Context, Error, EventLoop, Handler, Reply, Result};
use maypole_handlers::nats::{Nats, Options, Remote};
use std::time::Duration;

pub const SUBJECT: &str = "echo";

pub fn url(port: u16) -> String {
    format!("nats://127.0.0.1:{port}")
}

enum Message {
    Request(String, Reply<String>),
    Outcome(Result<(), Error>),
}

struct Echo(Remote<String, String>);

impl Handler<Message> for Echo {
    fn on_start(&mut self, cx: &mut Context<Message>) -> Result {
        self.0.serve(cx, Message::Request, |error| Message::Outcome(Err(error)));
        self.0.send(cx, &String::new(), Duration::from_secs(10), Message::Outcome);
        Ok(())
    }

    fn on_message(&mut self, _: &mut Context<Message>, message: Message) -> Result {
        match message {
            Message::Request(text, reply) => reply.send(text),
            Message::Outcome(outcome) => outcome.map(|()| println!())?,
        }
        Ok(())
    }
}

pub fn maypole(port: u16) -> Result {
    let remote = Nats::connect(&url(port), &Options::new())?.remote(SUBJECT)?;
    let mut event_loop = EventLoop::new()?;
    event_loop.spawn(Echo(remote));
    Ok(event_loop.run()?)
}

#[tokio::main(flavor = "current_thread")]
pub async fn bare(port: u16) -> Result {
    let client = async_nats::connect(url(port)).await?;
    let mut requests = client.queue_subscribe(SUBJECT, "workers".into()).await?;
    client.request("nobody", "".into()).await.unwrap_err();
    println!();
    while let Some(request) = requests.next().await {
        client.publish(request.reply.ok_or("it is no request")?, request.payload).await?;
    }
    Ok(())
}
