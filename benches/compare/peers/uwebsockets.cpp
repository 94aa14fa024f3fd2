// A WebSocket echo on uWebSockets: `uwebsockets PORT`. `build-uwebsockets` builds it.
#include "App.h"

struct Client {};

int main(int, char **argv) {
  uWS::App::WebSocketBehavior<Client> behaviour;
  behaviour.maxPayloadLength = 1 << 20;
  behaviour.maxBackpressure = 1 << 20;
  behaviour.message = [](auto *socket, std::string_view message, uWS::OpCode kind) { socket->send(message, kind); };
  uWS::App().ws<Client>("/*", std::move(behaviour)).listen("127.0.0.1", atoi(argv[1]), [](auto *) {}).run();
}
