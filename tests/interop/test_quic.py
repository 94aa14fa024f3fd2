"""The echo server's QUIC, against aioquic."""

import asyncio
import random
import subprocess

import pytest
from aioquic.asyncio import QuicConnectionProtocol, connect
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.events import ConnectionTerminated, DatagramFrameReceived, StreamReset

from conftest import PATIENCE, TARGET


class Client(QuicConnectionProtocol):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.datagrams = asyncio.Queue()
        self.resets = asyncio.Queue()
        self.end = asyncio.get_running_loop().create_future()

    def quic_event_received(self, event):
        if isinstance(event, DatagramFrameReceived):
            self.datagrams.put_nowait(event.data)
        if isinstance(event, StreamReset):
            self.resets.put_nowait(event.stream_id)
        if isinstance(event, ConnectionTerminated):
            self.end.set_result(event)
        super().quic_event_received(event)

    async def echo(self, data):
        reader, writer = await self.create_stream()
        writer.write(data)
        writer.write_eof()
        return await reader.read()


@pytest.fixture
def serve(start, pem, tls_flags):
    """Starts the server, and returns it with a way to connect."""

    def serve_with(*flags):
        server = start("maypole-echo", "--listen", 0, "--quic", 0, *tls_flags, *flags)
        server.port()
        port = server.port()

        def dial(protocol="echo"):
            settings = QuicConfiguration(alpn_protocols=[protocol], max_datagram_frame_size=65536, cafile=str(pem[0]))
            settings.server_name = "localhost"
            return connect("127.0.0.1", port, configuration=settings, create_protocol=Client)

        return server, dial

    return serve_with


def finish(work):
    asyncio.run(asyncio.wait_for(work, PATIENCE))


def test_streams_and_datagrams_come_back_and_a_shutdown_closes_cleanly(serve):
    server, dial = serve()

    async def talk():
        async with dial() as client:
            messages = [random.Random(size).randbytes(size) for size in [0, 1, 1200, 2_000_000, *range(2, 150)]]
            assert await asyncio.gather(*map(client.echo, messages)) == messages
            for datagram in [b"", b"x" * 1000]:
                client._quic.send_datagram_frame(datagram)
                client.transmit()
                assert await client.datagrams.get() == datagram
            client.request_key_update()
            client.change_connection_id()
            assert await client.echo(b"again") == b"again"
            await asyncio.to_thread(server.stop)
            assert (await client.end).error_code == 0

    finish(talk())


def test_another_protocol_and_a_client_over_the_limit_are_refused(serve):
    _, dial = serve("--max-per-address", 1)

    async def is_refused(protocol):
        try:
            async with dial(protocol):
                return False
        except ConnectionError:
            return True

    async def talk():
        assert await is_refused("h3")
        async with dial() as client:
            assert await is_refused("echo")
            assert await client.echo(b"hello") == b"hello"

    finish(talk())


def test_the_idle_timeout_ends_a_stream_and_not_its_connection(serve):
    _, dial = serve("--idle-timeout", "1s")

    async def talk():
        async with dial() as client:
            reader, writer = await client.create_stream()
            writer.write(b"x")
            assert await reader.readexactly(1) == b"x"
            assert await client.resets.get() == writer.get_extra_info("stream_id")
            assert await client.echo(b"hello") == b"hello"

    finish(talk())


def test_quic_needs_a_certificate():
    command = [TARGET / "debug/maypole-echo", "--quic", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert result.returncode == 2
    assert "--tls-cert" in result.stderr
