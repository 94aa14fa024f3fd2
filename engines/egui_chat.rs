//! An egui window that joins `maypole-chat serve`: `cargo run --features egui --bin egui_chat [ADDRESS]`.
//!
//! The loop is a field of the app, which eframe keeps on the main thread. The window sleeps until the loop asks for a
//! frame.

use eframe::egui;
use maypole::framing::Lines;
use maypole::{Closed, Context, EventLoop, Handle, Handler, Result, StreamId};
use std::collections::VecDeque;
use std::time::Duration;

const LINES_KEPT: usize = 500;

#[derive(Default)]
struct Room {
    lines: VecDeque<String>,
    draft: String,
}

impl Room {
    fn show(&mut self, line: String) {
        if self.lines.len() == LINES_KEPT {
            self.lines.pop_front();
        }
        self.lines.push_back(line);
    }
}

struct Member {
    address: String,
    server: Option<StreamId>,
}

impl Member {
    /// The draft stays if there is no connection.
    fn send(&mut self, cx: &mut Context) -> Result {
        Ok(cx.with_host(|room: &mut Room, cx| {
            if let Some(server) = self.server {
                let draft = std::mem::take(&mut room.draft);
                cx.write(server, format!("{draft}\n"));
                room.show(format!("> {draft}"));
            }
        })?)
    }
}

impl Handler for Member {
    fn on_start(&mut self, cx: &mut Context) -> Result {
        let server = cx.connect(self.address.as_str());
        cx.set_framing(server, Lines::new(16 * 1024));
        self.server = Some(server);
        Ok(())
    }

    fn on_read(&mut self, cx: &mut Context, _: StreamId, line: &[u8]) -> Result {
        Ok(cx.with_host(|room: &mut Room, _| room.show(String::from_utf8_lossy(line).into()))?)
    }

    fn on_close(&mut self, cx: &mut Context, _: StreamId, closed: Closed) -> Result {
        self.server = None;
        Ok(cx.with_host(|room: &mut Room, _| room.show(format!("! disconnected: {closed}")))?)
    }
}

struct App {
    network: EventLoop,
    member: Handle<Member>,
    room: Room,
}

impl eframe::App for App {
    // eframe calls this even while the window is hidden.
    fn logic(&mut self, _: &egui::Context, _: &mut eframe::Frame) {
        if let Err(error) = self.network.pump_with(Duration::from_millis(2), &mut self.room) {
            self.room.show(format!("! {error}"));
        }
    }

    fn ui(&mut self, ui: &mut egui::Ui, _: &mut eframe::Frame) {
        egui::Panel::bottom("draft").show(ui, |ui| {
            let field = ui.add(egui::TextEdit::singleline(&mut self.room.draft).desired_width(f32::INFINITY));
            if ui.input(|input| input.key_pressed(egui::Key::Enter)) && !self.room.draft.trim().is_empty() {
                let sent = self.network.with_host(&self.member, &mut self.room, Member::send);
                if let Err(error) = sent.map_err(Into::into).flatten() {
                    self.room.show(format!("! {error}"));
                }
            }
            field.request_focus();
        });
        egui::CentralPanel::default().show(ui, |ui| {
            egui::ScrollArea::vertical().auto_shrink(false).stick_to_bottom(true).show(ui, |ui| {
                for line in &self.room.lines {
                    let text = egui::RichText::new(line);
                    ui.label(if line.starts_with('!') { text.background_color(egui::Color32::DARK_RED) } else { text });
                }
            });
        });
    }

    /// Delivers the last lines, for the grace time at most.
    fn on_exit(&mut self, _: Option<&eframe::glow::Context>) {
        self.network.shutdown_handle().shutdown();
        if let Err(error) = self.network.run_with(&mut self.room) {
            eprintln!("{error}");
        }
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7001".into());
    let mut network = EventLoop::builder().grace(Duration::from_secs(1)).build()?;
    let member = network.spawn(Member { address, server: None });
    let viewport = egui::ViewportBuilder::default().with_inner_size([560.0, 400.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    let create = Box::new(|creation: &eframe::CreationContext<'_>| {
        let window = creation.egui_ctx.clone();
        network.wake_with(move || window.request_repaint())?;
        Ok(Box::new(App { network, member, room: Room::default() }) as Box<dyn eframe::App>)
    });
    Ok(eframe::run_native("maypole in egui", options, create)?)
}
