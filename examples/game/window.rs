//! The player's frame loop: runs the event loop for at most 2 ms, then draws.

use crate::client::Client;
use crate::world::{RADIUS, SIZE, STEP, World};
use maypole::{EventLoop, Handle, Result, Status};
use maypole_examples::canvas::{BACKGROUND, CHARACTER_WIDTH, Canvas, FAINT, INK, PALETTE, Screen};
use std::collections::HashSet;
use std::time::{Duration, Instant};
use winit::application::ApplicationHandler;
use winit::event::{KeyEvent, WindowEvent};
use winit::event_loop::{ActiveEventLoop, ControlFlow};
use winit::keyboard::{Key, NamedKey};
use winit::window::WindowId;

struct Game {
    network: EventLoop,
    client: Handle<Client>,
    world: World,
    held: HashSet<NamedKey>,
    screen: Option<Screen>,
    next_frame: Instant,
    outcome: Result,
}

impl Game {
    fn frame(&mut self, host: &ActiveEventLoop) -> Result {
        if self.network.pump_with(Duration::from_millis(2), &mut self.world)? == Status::Finished {
            host.exit();
        }
        let axis = |less, more| i32::from(self.held.contains(&more)) - i32::from(self.held.contains(&less));
        let heading = [axis(NamedKey::ArrowLeft, NamedKey::ArrowRight), axis(NamedKey::ArrowUp, NamedKey::ArrowDown)];
        let steered = self.network.with(&self.client, |client, cx| {
            client.steer(cx, heading);
            client.me
        });
        let screen = match &mut self.screen {
            Some(screen) => screen,
            none => none.insert(Screen::open(host, "maypole game", SIZE[0], SIZE[1])?),
        };
        screen.draw(|canvas| paint(canvas, &self.world, steered.ok().flatten()))
    }
}

impl ApplicationHandler for Game {
    fn resumed(&mut self, _: &ActiveEventLoop) {}

    fn about_to_wait(&mut self, host: &ActiveEventLoop) {
        let now = Instant::now();
        if now >= self.next_frame && !host.exiting() {
            self.next_frame = (self.next_frame + STEP).max(now);
            self.outcome = self.frame(host).inspect_err(|_| host.exit());
        }
        host.set_control_flow(ControlFlow::WaitUntil(self.next_frame));
    }

    fn window_event(&mut self, host: &ActiveEventLoop, _: WindowId, event: WindowEvent) {
        match event {
            WindowEvent::CloseRequested => host.exit(),
            WindowEvent::Focused(false) => self.held.clear(),
            WindowEvent::KeyboardInput { event: KeyEvent { logical_key: Key::Named(key), state, .. }, .. } => {
                _ = if state.is_pressed() { self.held.insert(key) } else { self.held.remove(&key) };
            }
            _ => {}
        }
    }
}

fn paint(canvas: &mut Canvas, world: &World, me: Option<i32>) {
    canvas.text(12.0, 8.0, "arrow keys: race to the coin", FAINT);
    canvas.disc(world.coin[0] as f32, world.coin[1] as f32, 8.0, 0xffd75e);
    for (&id, player) in world.players.iter().filter(|(_, player)| player.step > 0) {
        let [x, y] = player.at.map(|at| at as f32);
        let score = player.score.to_string();
        if Some(id) == me {
            canvas.disc(x, y, RADIUS as f32 + 3.0, INK);
        }
        canvas.disc(x, y, RADIUS as f32, PALETTE[id as usize % PALETTE.len()]);
        canvas.text(x - score.len() as f32 * CHARACTER_WIDTH / 2.0, y - 8.0, &score, BACKGROUND);
    }
}

pub fn play(client: Client) -> Result {
    let mut network = EventLoop::new()?;
    let client = network.spawn(client);
    let next_frame = Instant::now();
    let mut game = Game {
        network,
        client,
        world: World::default(),
        held: HashSet::new(),
        screen: None,
        next_frame,
        outcome: Ok(()),
    };
    winit::event_loop::EventLoop::new()?.run_app(&mut game)?;
    // So that the server is told, and does not wait for a timeout.
    game.network.shutdown_handle().shutdown();
    game.outcome.and(game.network.run_with(&mut game.world).map_err(Into::into))
}
