"""What a server does with peers that are no good writers, while a good one goes on."""

import contextlib
import json
import pickle
import socket
import struct
import threading
from multiprocessing.connection import Client

import numpy as np
import pytest

import jreplay
from jreplay._memory.actors import channel, server
from tests.actors.cast import KEY, counts_in, script, steps_of

WHO = {"protocol": channel.PROTOCOL, "stream": 1, "ticket": None}
GREETING = {"call": "greet", "with": WHO}
BEGIN = {"call": "begin", "with": {"shape": []}}
ROW_BYTES = 2 * 600 + 4 + 4 + 2 + 1 + 4 + 4


@pytest.fixture
def address(new_memory):
    """A server, whose stream 0 must have got just the steps of a good writer by the end."""
    memory = new_memory(streams=2, example=steps_of(0, 1)[0])
    address, stop, sent = memory.serve("127.0.0.1", 0, key=KEY).address, threading.Event(), []

    def act():
        for step in script(0):
            writer.add(step)
            sent.append(step)
            if stop.wait(0.005):
                return

    with jreplay.connect(address, key=KEY, stream=0) as writer:
        (thread := threading.Thread(target=act)).start()
        yield address
        stop.set()
        thread.join()
    stored, entries = memory.contents(), memory.entries()
    assert np.count_nonzero(entries.valid & (entries.stream == 0)) == len(sent)
    np.testing.assert_array_equal(stored.obs[: len(sent)], [step.obs for step in sent])


@contextlib.contextmanager
def peer(address, *requests):
    """A connection that knows the key, and has had these requests answered."""
    with Client(address, authkey=KEY.encode()) as connection:
        for request in requests:
            connection.send_bytes(json.dumps(request).encode())
            assert "error" not in json.loads(connection.recv_bytes())
        yield connection


def raw(connection):
    return socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)


def last_words(link):
    """Returns what comes until the server hangs up, which it must do soon."""
    with link, contextlib.suppress(ConnectionResetError):
        link.settimeout(20)
        return b"".join(iter(lambda: link.recv(4096), b""))
    return b""


def test_a_wrong_key_is_refused(address):
    with pytest.raises(PermissionError, match="refused the key"):
        jreplay.connect(address, key="another")


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack("!i", 20) + b"slow"])
def test_a_stranger_is_dropped(address, sent, monkeypatch):
    monkeypatch.setattr(server, "_GREETING_SECONDS", 0.5)
    link = socket.create_connection(address)
    link.sendall(sent)
    assert b"WELCOME" not in last_words(link)


def test_a_message_above_the_limit_is_refused_by_its_header(address):
    with peer(address, GREETING) as connection:
        link = raw(connection)
        link.sendall(struct.pack("!i", channel.MOST_MESSAGE_BYTES + 1))
        assert b"bad message length" in last_words(link)


@pytest.mark.parametrize("requests", [[GREETING], [GREETING, BEGIN]], ids=["message", "row"])
def test_a_peer_that_stalls_loses_its_stream(address, requests, monkeypatch):
    monkeypatch.setattr(channel, "STALL_SECONDS", 1)
    with peer(address, *requests) as connection:
        link = raw(connection)
        link.sendall(struct.pack("!i", 100) + b"{")
        assert b"stalled" in last_words(link)
    with peer(address, GREETING, BEGIN):
        pass


@pytest.mark.parametrize("size", [ROW_BYTES - 1, ROW_BYTES + 4])
def test_rows_of_a_wrong_size_are_refused(address, size):
    with peer(address, GREETING, BEGIN) as connection:
        link = raw(connection)
        link.sendall((bytes(size - 4) + b"step") * 2)
        assert b"no step of the memory's shapes" in last_words(link)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("requests", [[], [GREETING], [GREETING, BEGIN]])
def test_a_pickle_is_never_opened(address, requests, tmp_path):
    with peer(address, *requests) as connection:
        connection.send_bytes(pickle.dumps(Trap(tmp_path / "sprung")) + bytes(ROW_BYTES))
        last_words(raw(connection))
    assert not (tmp_path / "sprung").exists()


def damaged(message, rng):
    message, how = bytearray(message), rng.integers(4)
    place = rng.integers(len(message))
    if how == 0:
        message[place] = rng.integers(256)
    elif how == 1:
        del message[place:]
    elif how == 2:
        message[place:place] = rng.bytes(rng.integers(1, 9))
    else:
        message[place:] = rng.bytes(len(message) - place)
    return bytes(message)


def test_damaged_messages_disturb_no_other_writer(address, rng):
    def framed(message):
        return struct.pack("!i", len(message)) + message

    messages = [json.dumps(request).encode() for request in (GREETING, BEGIN)]
    kinds = b"step", b"prio", b"trun", b"step", b"clos"
    for turn in range(140):
        sent = [*map(framed, messages), *(rng.bytes(ROW_BYTES - 4) + kind for kind in kinds)]
        victim = turn % len(sent)
        is_inside = victim < len(messages) and rng.random() < 0.7
        sent[victim] = (
            framed(damaged(messages[victim], rng)) if is_inside else damaged(sent[victim], rng)
        )
        with peer(address) as connection, contextlib.suppress(ConnectionError):
            link = raw(connection)
            link.sendall(b"".join(sent))
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
            last_words(link)
    with peer(address, GREETING, BEGIN):
        pass


@pytest.mark.parametrize(
    "example",
    [
        {"type": "array", "dtype": "float32", "shape": [2**30, 2**30]},
        {"type": "array", "dtype": "float32", "shape": [-1]},
        {"type": "array", "dtype": "object", "shape": []},
        {"type": "other", "class": "Mine", "static": [], "children": [], "code": "x"},
        {"type": "none"},
        {"type": "eval"},
        [],
    ],
)
def test_a_bad_example_leaves_the_memory_unused(new_memory, example):
    memory = new_memory(view=jreplay.Items())
    address = memory.serve("127.0.0.1", 0, key=KEY).address
    with peer(address, GREETING | {"with": WHO | {"stream": None}}) as connection:
        request = {"call": "begin", "with": {"shape": [], "example": example}}
        connection.send_bytes(json.dumps(request).encode())
        assert "error" in json.loads(connection.recv_bytes())
    with jreplay.connect("{}:{}".format(*address), key=KEY.encode()) as writer:
        writer.add(7)
    assert memory.contents().tolist() == [7]


def test_only_serve_listens_on_the_network_and_only_on_its_host(new_memory, monkeypatch):
    bound, bind = [], socket.socket.bind
    monkeypatch.setattr(socket.socket, "bind", lambda s, to: bound.append(s.family) or bind(s, to))
    memory = new_memory()
    memory.writer().close()
    assert bound == [socket.AF_UNIX]
    assert memory.serve("127.0.0.1", 0, key=KEY).address[0] == "127.0.0.1" and len(bound) == 2


@pytest.mark.parametrize(
    ("host", "port", "key", "message"),
    [
        ("", 0, KEY, "host must be"),
        (None, 0, KEY, "host must be"),
        ("127.0.0.1", 2**16, KEY, "port must be"),
        ("127.0.0.1", 0, "", "key is empty"),
        ("127.0.0.1", 0, None, "key must be"),
    ],
)
def test_serve_refuses(new_memory, host, port, key, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new_memory().serve(host, port, key=key)


def test_a_closed_server_keeps_what_came_and_frees_its_port(new_memory):
    memory = new_memory()
    with memory.serve("127.0.0.1", 0, key=KEY) as first:
        writer = jreplay.connect(first.address, key=KEY)
        for step in steps_of(8, 4):
            writer.add(step)
        memory.contents()  # It waits for what has been sent.
    assert counts_in(memory) == {8: 4} and KEY not in repr((first, writer))
    with pytest.raises(jreplay.ClosedError):
        writer.add(step)
    with pytest.raises(ConnectionRefusedError):
        jreplay.connect(first.address, key=KEY)
    memory.serve(*first.address, key=KEY)
