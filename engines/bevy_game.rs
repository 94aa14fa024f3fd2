//! A Bevy player for the `game` example's server: `cargo run --features bevy --bin bevy_game [ADDRESS [KEY]]`.
//!
//! The loop is a non-send resource, so Bevy runs the systems that use it on the main thread.

#[path = "../examples/game"]
#[allow(dead_code)] // The server's half of them.
mod game {
    pub mod client;
    pub mod protocol;
    pub mod world;
}

use bevy::prelude::*;
use game::client::Client;
use game::{protocol, world};
use maypole::{EventLoop, Handle, ShutdownCause, Status};
use std::collections::BTreeSet;
use std::time::Duration;

struct Network {
    event_loop: EventLoop,
    client: Handle<Client>,
}

#[derive(Resource, Default)]
struct Game {
    world: world::World,
    me: Option<i32>,
}

#[derive(Component)]
struct Coin;

#[derive(Component)]
struct Avatar(i32);

fn set_up(mut commands: Commands) {
    commands.spawn(Camera2d);
    commands.spawn((Coin, Sprite::from_color(Color::srgb_u8(255, 215, 94), Vec2::splat(16.0))));
}

fn pump(mut network: NonSendMut<Network>, mut game: ResMut<Game>, mut exit: MessageWriter<AppExit>) {
    let status = network.event_loop.pump_with(Duration::from_millis(2), &mut game.world);
    // The pump would return a handler's failure only once the loop has finished.
    let failure = match (network.event_loop.shutdown_cause(), &status) {
        (Some(ShutdownCause::Failure(failure)), _) | (_, Err(failure)) => failure,
        (_, Ok(Status::Finished)) => {
            exit.write(AppExit::Success);
            return;
        }
        _ => return,
    };
    eprintln!("{failure}");
    exit.write(AppExit::error());
}

fn steer(mut network: NonSendMut<Network>, mut game: ResMut<Game>, keys: Res<ButtonInput<KeyCode>>) {
    let Network { event_loop, client } = &mut *network;
    if keys.just_pressed(KeyCode::Escape) {
        // Frames go on while the connection closes, and `pump` then ends the app.
        event_loop.shutdown_handle().shutdown();
    }
    let axis = |less, more| i32::from(keys.pressed(more)) - i32::from(keys.pressed(less));
    let heading = [axis(KeyCode::ArrowLeft, KeyCode::ArrowRight), axis(KeyCode::ArrowUp, KeyCode::ArrowDown)];
    // During a shutdown the handler has stopped before the loop has.
    _ = event_loop.with(client, |client, cx| {
        client.steer(cx, heading);
        game.me = client.me;
    });
}

fn quit_on_close(mut requests: MessageReader<bevy::window::WindowCloseRequested>, network: NonSend<Network>) {
    if requests.read().count() > 0 {
        network.event_loop.shutdown_handle().shutdown();
    }
}

/// The game counts from the top left corner, and Bevy from the middle upwards.
fn place([x, y]: world::Point) -> Transform {
    Transform::from_xyz((x - world::SIZE[0] / 2) as f32, (world::SIZE[1] / 2 - y) as f32, 0.0)
}

fn show(
    mut commands: Commands,
    game: Res<Game>,
    mut coin: Single<&mut Transform, With<Coin>>,
    mut avatars: Query<(Entity, &Avatar, &mut Transform), Without<Coin>>,
) {
    **coin = place(game.world.coin);
    let mut shown = BTreeSet::new();
    for (entity, &Avatar(id), mut transform) in &mut avatars {
        shown.insert(id);
        match game.world.players.get(&id) {
            Some(player) => *transform = place(player.at),
            None => commands.entity(entity).despawn(),
        }
    }
    for (&id, player) in game.world.players.iter().filter(|(id, player)| player.step > 0 && !shown.contains(id)) {
        let colour = if game.me == Some(id) { Color::WHITE } else { Color::srgb_u8(90, 160, 255) };
        let size = Vec2::splat(2.0 * world::RADIUS as f32);
        commands.spawn((Avatar(id), Sprite::from_color(colour, size), place(player.at)));
    }
}

fn main() -> maypole::Result<AppExit> {
    let mut args = std::env::args().skip(1);
    let address = args.next().unwrap_or("127.0.0.1:7002".into());
    let key = args.next().map(|key| key.parse()).transpose()?;
    let mut event_loop = EventLoop::new()?;
    let client = event_loop.spawn(Client::new(&address, key)?);

    let resolution = (world::SIZE[0] as u32, world::SIZE[1] as u32).into();
    let window = Window { title: "maypole in Bevy".into(), resolution, resizable: false, ..default() };
    let windows = WindowPlugin { primary_window: Some(window), close_when_requested: false, ..default() };
    let mut app = App::new();
    app.add_plugins(DefaultPlugins.set(windows))
        .insert_non_send(Network { event_loop, client })
        .init_resource::<Game>()
        .add_systems(Startup, set_up)
        .add_systems(Update, (pump, steer, quit_on_close, show).chain());
    Ok(app.run())
}
